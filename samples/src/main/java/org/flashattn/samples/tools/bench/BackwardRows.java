package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import java.util.Optional;
import java.util.function.BiConsumer;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.GradientCheck;
import org.flashattn.samples.check.Place;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.Query;

/** The backward pass of a prompt. A row includes every kernel of the call. */
final class BackwardRows {
  /** By convention, backward counts five matrix products to forward's two. */
  private static final double WORK_OVER_FORWARD = 2.5;

  private BackwardRows() {}

  static Row.Setup setup(Words words) {
    Shape shape = words.shape();
    DataType type = words.type();
    boolean deterministic = words.has("deterministic");
    Optional<StatedMask> stated = StatedMask.take(words, shape);
    boolean ofBias = words.has("bias-gradient");
    BiConsumer<Layer, Trial> options = Options.take(words);
    return trial -> {
      DeviceStream stream = trial.stream();
      Activations x = trial.activations(shape, type);
      Layer layer = Layer.of(x);
      stated.ifPresent(form -> form.applyTo(layer));
      options.accept(layer, trial);
      if (ofBias && (layer.bias == null || layer.bias.size(2) < shape.length())) {
        throw new IllegalArgumentException("'bias-gradient' needs a bias for each query and key");
      }
      AttentionInputs inputs = layer.newInputs();
      long[] queries = x.q().shape();
      long[] keys = x.k().shape();
      Tensor lse = stream.tensor(DataType.FP32, Arrays.copyOf(queries, queries.length - 1));
      AttentionResult result = AttentionResult.of(layer.out, lse);
      Tensor dOut = trial.random(type, queries);
      AttentionGradients three =
          AttentionGradients.of(
              stream.tensor(type, queries), stream.tensor(type, keys), stream.tensor(type, keys));
      AttentionGradients gradients =
          ofBias ? three.withBias(stream.tensor(DataType.FP32, layer.bias.shape())) : three;
      layer.attention.forward(stream, inputs, result);

      Attention attention = deterministic ? layer.attention.deterministic() : layer.attention;
      double share = stated.map(StatedMask::shareOfWork).orElse(1.0);
      BiConsumer<Query, Place> reference = layer.check::applyOptions;
      return trial.checkAndTime(
          attention.prepareBackward(stream, inputs, result, AttentionResult.of(dOut), gradients),
          () ->
              Math.max(
                  GradientCheck.largestError(x, result, dOut, gradients, reference),
                  ofBias
                      ? GradientCheck.biasError(x, result, dOut, gradients.bias(), reference)
                      : 0),
          Work.flops(WORK_OVER_FORWARD * shape.flops() * share),
          Trial.NO_GRAPH);
    };
  }
}
