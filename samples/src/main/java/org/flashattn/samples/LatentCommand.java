package org.flashattn.samples;

import static org.flashattn.samples.examples.LatentModel.COMPRESSED;
import static org.flashattn.samples.examples.LatentModel.PLAIN;
import static org.flashattn.samples.examples.LatentModel.ROTARY;

import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.samples.check.Deviation;
import org.flashattn.samples.check.Rotation;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.check.Tolerance;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.Latent;
import org.flashattn.samples.examples.LatentModel;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;

/** Runs {@link Latent}, and compares with the same layer in its ordinary form. */
@Command(
    name = "latent",
    description =
        "Run a DeepSeek-style layer over a latent cache, and compare with ordinary attention.")
final class LatentCommand extends ExampleCommand {
  private static final int MOST_TOKENS = 2048;
  private static final int MOST_HEADS = 128;
  private static final int DECODED_TOKENS = 8;

  /** The types of cache, under the library's names. */
  private enum Format {
    FP16,
    BF16,
    E4M3,
    MLA656
  }

  @Option(names = "--tokens", paramLabel = "N", description = "The length. Default: 128.")
  private int tokens = 128;

  @Option(names = "--heads", paramLabel = "N", description = "Query heads. Default: 16.")
  private int heads = 16;

  @Option(
      names = "--cache",
      paramLabel = "TYPE",
      description = "fp16, bf16 (the default), e4m3 or mla656.")
  private Format format = Format.BF16;

  @Override
  void validate() {
    requireWithin("--tokens", tokens, MOST_TOKENS);
    requireWithin("--heads", heads, MOST_HEADS);
  }

  @Override
  void run(DeviceStream stream) {
    DataType stored = DataType.valueOf(format.name());
    DataType computed = format == Format.FP16 ? DataType.FP16 : DataType.BF16;
    int prompt = Math.max(tokens - DECODED_TOKENS, 1);
    print(
        "Work",
        "%s: a prompt of %s, then %s",
        Text.count(heads, "head"),
        Text.count(prompt, "token"),
        Text.count(tokens - prompt, "decoding step"));
    print(
        "Cache",
        "A token takes %d bytes, and its ordinary keys and values would take %d",
        Shape.rowBytes(stored, COMPRESSED + ROTARY),
        heads * Shape.rowBytes(computed, PLAIN + ROTARY + PLAIN));

    LatentModel model = new LatentModel(tokens, heads);
    Latent layer = new Latent(stream, model, computed, stored);
    FloatBuffer output = FloatBuffer.allocate(tokens * heads * PLAIN).put(layer.step(prompt));
    for (int token = prompt; token < tokens; token++) {
      output.put(layer.step(1));
    }
    double error =
        IntStream.range(0, heads)
            .parallel()
            .mapToDouble(head -> worstRow(model, head, output.array()))
            .reduce(0, Math::max);
    print(
        "Result",
        "Equal to ordinary attention with head sizes 192/128 within %s's rounding: the worst row differs by %.1e of its size",
        Text.name(format),
        Tolerance.require("the worst row", error, Tolerance.of(stored)));
  }

  /** In the ordinary form, each head has its own keys of 192 channels and values of 128. */
  private double worstRow(LatentModel model, int head, float[] output) {
    double[][] keys = new double[tokens][];
    double[][] values = new double[tokens][];
    Rows actual = Rows.of(output, PLAIN, token -> (token * heads + head) * PLAIN);
    double worst = 0;
    for (int token = 0; token < tokens; token++) {
      float[] compressed = model.compressed[token];
      keys[token] =
          joined(LatentModel.times(model.keyUp[head], compressed), model.rotaryKeys[token], token);
      values[token] = Vectors.widen(LatentModel.times(model.valueUp[head], compressed));
      double[] q = joined(model.plainQueries[token][head], model.rotaryQueries[token][head], token);
      Query query =
          new Query(q, Rows.computed(q.length, key -> keys[key]), KeyRange.all(token + 1));
      double[] expected = query.attend().output(Rows.computed(PLAIN, key -> values[key])).value();
      worst = Math.max(worst, new Deviation().add(actual.get(token), expected).relative());
    }
    return worst;
  }

  private static double[] joined(float[] plain, float[] rotary, int position) {
    double[] rotated = Rotation.interleaved(Vectors.widen(rotary), position);
    return DoubleBuffer.allocate(PLAIN + ROTARY).put(Vectors.widen(plain)).put(rotated).array();
  }
}
