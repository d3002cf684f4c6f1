package org.flashattn.samples;

import static org.flashattn.DataType.BF16;

import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Difference;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.samples.examples.Shards;
import org.flashattn.testkit.Window;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;

/** Runs {@link Shards}, and compares with the unsharded call. */
@Command(
    name = "shards",
    description = "Compute causal attention in shards, merge them, and compare with the whole.")
final class ShardsCommand extends ExampleCommand {
  private static final int HEAD_SIZE = 128;
  private static final int MOST_TOKENS = 1 << 20;

  @Option(names = "--tokens", paramLabel = "N", description = "The length. Default: 2048.")
  private int tokens = 2048;

  @Option(names = "--shards", paramLabel = "N", description = "How many shards. Default: 4.")
  private int count = 4;

  @Override
  void validate() {
    requireWithin("--tokens", tokens, MOST_TOKENS);
    requireWithin("--shards", count, tokens);
  }

  @Override
  void run(DeviceStream stream) {
    print(
        "Work",
        "%s in %s: %s of attention and %s",
        Text.count(tokens, "token"),
        Text.count(count, "shard"),
        Text.count(count * (count + 1L) / 2, "call"),
        Text.count(count, "merge"));
    Shape shape = Shape.dense(1, tokens, 8, 2, HEAD_SIZE, Window.CAUSAL);
    Activations x = Activations.allocate(stream, shape, BF16).fill(new RandomTensors(stream));
    AttentionResult whole = Attention.causal().forward(stream, x.q(), x.k(), x.v());
    Shards shards = new Shards(tokens, count);
    double outputError = 0;
    double lseError = 0;
    for (int i = 0; i < count; i++) {
      try (AttentionResult merged = shards.attend(stream, i, x.q(), x.k(), x.v())) {
        outputError =
            Math.max(
                outputError,
                Difference.checkOutput(merged.output(), shards.shard(whole.output(), i)));
        lseError =
            Math.max(lseError, Difference.checkLse(merged.lse(), shards.shard(whole.lse(), i)));
      }
    }
    print(
        "Result",
        "Equal to the unsharded one within bf16's rounding: the worst row differs by %.1e of its size, and lse by %.1e",
        outputError,
        lseError);
  }
}
