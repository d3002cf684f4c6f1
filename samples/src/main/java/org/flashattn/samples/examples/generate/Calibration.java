package org.flashattn.samples.examples.generate;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.SplittableRandom;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;

/** Finds a quantised cache's scales by watching the model read a short text. */
final class Calibration implements SelfAttention {
  /** Several kinds of text, since each has keys and values of its own. */
  static final String TEXT =
      """
      The ferry left the harbour at 6:45, an hour before sunrise. "Will it snow?" asked the boy. \
      His aunt, who had made the crossing 300 times, shook her head and went on reading.

      Q: Why does ice float? A: Water expands by about 9% as it freezes, so ice is less dense.

      def mean(values: list[float]) -> float:
          return sum(values) / len(values)  # fails if empty

      1. Heat the oven to 180 degrees.
      2. Mix flour, sugar and two eggs, then bake for 25 minutes.

      TERMS: The tenant shall pay the rent monthly, and may not sublet the premises (see Section 4).
      Le train de nuit arrive demain matin. If x^2 + 3x = 10, then x = 2 or x = -5.
      In 1869 the canal opened, and trade between Europe and Asia grew quickly. Thanks for asking!
      """;

  /**
   * The cache holds keys after rotation, and in a short text the slow channels hardly turn. So each
   * key is sampled at this many random positions.
   */
  private static final int TURNS = 8;

  private final DeviceStream stream;
  private final DeviceStream scratch;
  private final DataType stored;
  private final Heads heads;
  private final SelfAttention exact;
  private final Append append;
  private final Tensor newKeys;
  private final Tensor newValues;
  private final Tensor rotatedKeys;
  private final AppendInputs inputs;
  private final List<Layer> layers = new ArrayList<>();

  record Layer(int index, Quantization keys, Quantization values) {}

  /** Returns scales, which last as long as the stream, for positions below {@code length}. */
  static List<Layer> run(
      DeviceStream stream, Llama model, int[] text, DataType stored, int length) {
    int[] tokens = Arrays.copyOf(text, Math.min(text.length, MAX_TOKENS));
    try (DeviceStream scratch = stream.device().newStream()) {
      Calibration calibration =
          new Calibration(stream, scratch, model, stored, tokens.length, length);
      model.forward(tokens, calibration);
      return calibration.layers;
    }
  }

  private Calibration(
      DeviceStream stream,
      DeviceStream scratch,
      Llama model,
      DataType stored,
      int tokens,
      int length) {
    this.stream = stream;
    this.scratch = scratch;
    this.stored = stored;
    Config config = model.config();
    heads = model.heads().first(tokens);
    CachedAttention.Format plain = CachedAttention.Format.plain(heads.k().type());
    exact = new CachedAttention(scratch, model, tokens, plain, Optional.empty());
    append = Append.rotary(CachedAttention.rotary(scratch, config, length));
    long[] shape = {TURNS, tokens, config.keyHeads(), config.headSize()};
    newKeys = scratch.tensor(DataType.FP32, 1, shape[1], shape[2], shape[3]);
    newValues = scratch.tensor(DataType.FP32, newKeys.shape());
    rotatedKeys = scratch.tensor(DataType.FP32, shape);
    int[] positions = new SplittableRandom(1).ints((long) TURNS * tokens, 0, length).toArray();
    inputs =
        AppendInputs.of(
                newKeys.broadcast(shape),
                newValues.broadcast(shape),
                rotatedKeys,
                scratch.tensor(DataType.FP32, shape),
                scratch.tensor(DataType.INT32, TURNS).copyFrom(new int[TURNS]))
            .positions(scratch.tensor(DataType.INT32, TURNS, tokens).copyFrom(positions));
  }

  @Override
  public void extend(int tokens) {
    exact.extend(tokens);
  }

  @Override
  public void attend(int layer) {
    scratch.waitFor(stream);
    newKeys.select(0, 0).copyFrom(heads.k());
    newValues.select(0, 0).copyFrom(heads.v());
    append.run(scratch, inputs);
    scratch.synchronize();
    layers.add(
        new Layer(
            layer,
            Quantization.calibrate(stream, stored, rotatedKeys),
            Quantization.calibrate(stream, stored, newValues)));
    scratch.waitFor(stream);
    exact.attend(layer);
    stream.waitFor(scratch);
  }
}
