package org.flashattn.samples.tools.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.BiConsumer;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.DropoutMask;

/** The options that a row may name. Each is given to the call and to its check alike. */
final class Options {
  private static final double SOFTCAP = 30;
  private static final DropoutMask DROPOUT = new DropoutMask(0.1, 1, 0);

  private Options() {}

  /** Returns what adds a row's options to its layer. */
  static BiConsumer<Layer, Trial> take(Words words) {
    List<BiConsumer<Layer, Trial>> options = new ArrayList<>();
    if (words.has("softcap")) {
      options.add((layer, trial) -> softcap(layer));
    }
    if (words.has("alibi")) {
      options.add((layer, trial) -> alibi(layer));
    }
    if (words.has("dropout")) {
      options.add((layer, trial) -> dropout(layer));
    }
    if (words.has("bias")) {
      options.add((layer, trial) -> bias(layer, trial, layer.q.type()));
    } else if (words.has("bias-fp32")) {
      options.add((layer, trial) -> bias(layer, trial, DataType.FP32));
    }
    if (words.has("mask")) {
      options.add((layer, trial) -> mask(layer));
    }
    if (words.has("prepared")) {
      options.add((layer, trial) -> prepareMask(layer));
    }
    return (layer, trial) -> options.forEach(option -> option.accept(layer, trial));
  }

  private static void softcap(Layer layer) {
    layer.attention = layer.attention.softcap(SOFTCAP);
    layer.check.addOption((query, place) -> query.softcap(SOFTCAP));
  }

  /** The slopes fall from head to head, down to 1/256. */
  private static void alibi(Layer layer) {
    float[] slopes = new float[layer.shape.queryHeads()];
    for (int head = 0; head < slopes.length; head++) {
      slopes[head] = (float) Math.pow(2, -8.0 * (head + 1) / slopes.length);
    }
    Tensor tensor = layer.stream.tensor(DataType.FP32, slopes.length).copyFrom(slopes);
    layer.addInput(inputs -> inputs.alibi(tensor));
    layer.check.addOption((query, place) -> query.alibi(slopes[place.head()], place.position()));
  }

  private static void dropout(Layer layer) {
    layer.attention = layer.attention.dropout(DROPOUT.share(), DROPOUT.seed(), DROPOUT.offset());
    layer.check.addOption(
        (query, place) -> query.dropout(DROPOUT, place.sequence(), place.head(), place.row()));
  }

  /** A random normal one for each head, query and key, which the batch shares. */
  private static void bias(Layer layer, Trial trial, DataType type) {
    Shape shape = layer.shape;
    Tensor bias = trial.random(type, 1, shape.queryHeads(), layer.queries.length(), shape.length());
    layer.addBias(bias);
    layer.check.addOption(
        (query, place) -> {
          float[] row =
              bias.select(0, 0).select(0, place.head()).select(0, place.row()).toFloatArray();
          query.bias(key -> row[key]);
        });
  }

  /** Hides a random half of each query's keys. The batch and the heads share it. */
  private static void mask(Layer layer) {
    int keys = layer.shape.length();
    Tensor mask = layer.stream.tensor(DataType.BOOL, 1, 1, layer.queries.length(), keys);
    boolean[] visible = new boolean[Math.toIntExact(mask.elements())];
    SplittableRandom random = new SplittableRandom(1);
    for (int i = 0; i < visible.length; i++) {
      visible[i] = random.nextBoolean();
    }
    mask.copyFrom(visible);
    layer.addInput(inputs -> inputs.mask(mask));
    layer.check.addOption((query, place) -> query.mask(key -> visible[place.row() * keys + key]));
  }

  /** Comes last, since it reads the mask, the bias and the ranges. */
  private static void prepareMask(Layer layer) {
    Tensor prepared = layer.attention.prepareMask(layer.stream, layer.newInputs());
    layer.addInput(inputs -> inputs.preparedMask(prepared));
  }
}
