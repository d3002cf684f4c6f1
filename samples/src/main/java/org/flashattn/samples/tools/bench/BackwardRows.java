package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import java.util.Optional;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.GradientCheck;
import org.flashattn.samples.check.Shape;

/** The backward pass of a prompt. A row includes every kernel of the call. */
final class BackwardRows {
  /** By convention, backward counts five matrix products to forward's two. */
  private static final double WORK_OVER_FORWARD = 2.5;

  private BackwardRows() {}

  static Row.Setup setup(Words words) {
    Shape shape = words.shape();
    DataType type = words.type();
    boolean deterministic = words.has("deterministic");
    Optional<StatedMask> stated = StatedMask.take(words);
    boolean ofBias = stated.equals(Optional.of(StatedMask.BIAS)) && words.has("bias-gradient");
    return trial -> {
      DeviceStream stream = trial.stream();
      Activations x = trial.activations(shape, type);
      Layer layer = Layer.of(x);
      stated.ifPresent(form -> form.applyTo(layer));
      AttentionInputs inputs = layer.newInputs();
      long[] queries = x.q().shape();
      long[] keys = x.k().shape();
      Tensor lse = stream.tensor(DataType.FP32, Arrays.copyOf(queries, queries.length - 1));
      AttentionResult result = AttentionResult.of(layer.out, lse);
      Tensor dOut = trial.random(type, queries);
      AttentionGradients three =
          AttentionGradients.of(
              stream.tensor(type, queries), stream.tensor(type, keys), stream.tensor(type, keys));
      long tokens = x.q().size(-3);
      AttentionGradients gradients =
          ofBias ? three.withBias(stream.tensor(DataType.FP32, 1, 1, tokens, tokens)) : three;
      layer.attention.forward(stream, inputs, result);

      Attention attention = deterministic ? layer.attention.deterministic() : layer.attention;
      return trial.checkAndTime(
          attention.prepareBackward(stream, inputs, result, AttentionResult.of(dOut), gradients),
          () -> GradientCheck.largestError(x, result, dOut, gradients),
          Work.flops(WORK_OVER_FORWARD * shape.flops()),
          Trial.NO_GRAPH);
    };
  }
}
