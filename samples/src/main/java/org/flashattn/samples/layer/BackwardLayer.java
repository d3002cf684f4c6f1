package org.flashattn.samples.layer;

import java.util.Arrays;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/** A plain layer after its forward pass, with random normal inputs and output gradient. */
public final class BackwardLayer {
  private final Layer layer;
  private final AttentionInputs inputs;
  private final AttentionResult result;
  private final Tensor outputGradient;
  private final AttentionGradients gradients;

  /** Makes the tensors and queues forward. */
  public BackwardLayer(DeviceStream stream, LayerShape shape, DataType type, RandomPool numbers) {
    layer = Layer.random(stream, shape, type, numbers);
    inputs = layer.inputs();
    long[] queries = layer.q().shape();
    long[] keys = layer.k().shape();
    Tensor lse = stream.tensor(DataType.FP32, Arrays.copyOf(queries, queries.length - 1));
    result = AttentionResult.of(layer.out(), lse);
    outputGradient = stream.tensor(type, queries);
    numbers.fill(outputGradient);
    gradients =
        AttentionGradients.of(
            stream.tensor(type, queries), stream.tensor(type, keys), stream.tensor(type, keys));
    layer.attention().forward(stream, inputs, result);
  }

  /** Prepares the backward call. */
  public PreparedCall prepare(boolean deterministic) {
    Attention attention = deterministic ? layer.attention().deterministic() : layer.attention();
    return attention.prepareBackward(
        layer.stream(), inputs, result, AttentionResult.of(outputGradient), gradients);
  }

  /** As {@link Layer#check}, for the gradients of the batch's first key head and its last. */
  public double check() {
    layer.stream().synchronize();
    LayerShape shape = layer.shape();
    return Math.max(check(0, 0), check(shape.lengths().size() - 1, shape.keyHeads() - 1));
  }

  private double check(int sequence, int keyHead) {
    return new GradientCheck(layer, result, outputGradient, sequence, keyHead)
        .largestError(gradients);
  }

  AttentionGradients gradients() {
    return gradients;
  }
}
