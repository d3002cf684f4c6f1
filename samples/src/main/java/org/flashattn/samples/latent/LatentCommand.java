package org.flashattn.samples.latent;

import static org.flashattn.samples.cli.Ranges.requireWithin;
import static org.flashattn.samples.latent.Matrices.PLAIN;
import static org.flashattn.samples.latent.Matrices.ROTARY;

import java.io.PrintWriter;
import java.nio.FloatBuffer;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Deviation;
import org.flashattn.samples.layer.LatentShape;
import picocli.CommandLine.Command;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.Spec;

/** Shows that the two forms of a layer of latent attention give the same output. */
@Command(
    name = "latent",
    description =
        "Run a DeepSeek-style layer over a latent cache, and compare with ordinary attention.")
public final class LatentCommand implements Runnable {
  private static final int MOST_TOKENS = 2048;
  private static final int MOST_HEADS = 128;
  private static final int DECODED_TOKENS = 8;

  /** A cache's type, that of the queries, and four times the largest error of one rounding. */
  private enum Format {
    FP16(DataType.FP16, DataType.FP16, 4 * 0x1p-11),
    BF16(DataType.BF16, DataType.BF16, 4 * 0x1p-8),
    E4M3(DataType.E4M3, DataType.BF16, 4 * 0x1p-4),
    MLA656(DataType.MLA656, DataType.BF16, 4 * 0x1p-4);

    private final DataType stored;
    private final DataType computed;
    private final double limit;

    Format(DataType stored, DataType computed, double limit) {
      this.stored = stored;
      this.computed = computed;
      this.limit = limit;
    }
  }

  @Spec private CommandSpec spec;

  @Option(names = "--tokens", paramLabel = "N", description = "The length. Default: 128.")
  private int tokens = 128;

  @Option(names = "--heads", paramLabel = "N", description = "Query heads. Default: 16.")
  private int heads = 16;

  @Option(
      names = "--cache",
      paramLabel = "TYPE",
      description = "fp16, bf16 (the default), e4m3 or mla656.")
  private Format format = Format.BF16;

  @Mixin private DeviceOptions deviceOptions;

  @Override
  public void run() {
    requireWithin(spec, "--tokens", tokens, MOST_TOKENS);
    requireWithin(spec, "--heads", heads, MOST_HEADS);
    Device device = deviceOptions.select();
    Matrices layer = new Matrices(tokens, heads);
    int prompt = Math.max(tokens - DECODED_TOKENS, 1);
    try (DeviceStream stream = device.newStream()) {
      float[] expected = OrdinaryForm.attend(stream, layer);
      AbsorbedForm absorbed = new AbsorbedForm(stream, layer, format.computed, format.stored);
      FloatBuffer actual = FloatBuffer.allocate(expected.length).put(absorbed.step(prompt));
      for (int token = prompt; token < tokens; token++) {
        actual.put(absorbed.step(1));
      }
      report(device, prompt, Deviation.worstRow(actual.array(), expected, PLAIN));
    }
  }

  private void report(Device device, int prompt, double error) {
    PrintWriter out = spec.commandLine().getOut();
    out.println(Text.describe(device));
    out.println(
        Text.format(
            "%s: a prompt of %s, then %s",
            Text.count(heads, "head"),
            Text.count(prompt, "token"),
            Text.count(tokens - prompt, "decoding step")));
    out.println(
        Text.format(
            "A cached token takes %d bytes, and its ordinary keys and values would take %d",
            new LatentShape(1, 1, heads, 1).cacheBytes(format.stored),
            heads * (PLAIN + ROTARY + PLAIN) * format.computed.bits() / Byte.SIZE));
    String difference = Text.format("the worst row differs by %.1e of its size", error);
    if (!(error <= format.limit)) {
      throw new IllegalStateException("wrong result: " + difference);
    }
    out.println(
        Text.format(
            "Equal to ordinary attention with head sizes 192/128 within %s's rounding: %s",
            Text.name(format), difference));
  }
}
