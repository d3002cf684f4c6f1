package org.flashattn.samples;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.samples.cli.Ranges.requireWithin;

import java.io.PrintWriter;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Deviation;
import org.flashattn.samples.layer.RandomPool;
import picocli.CommandLine.Command;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.Spec;

/**
 * Causal attention over one sequence, a shard of queries and a shard of keys at a time. In ring
 * attention each device keeps one shard of the queries, and the shards of keys come by in turn.
 */
@Command(
    name = "shards",
    description = "Compute causal attention in shards, merge them, and compare with the whole.")
final class ShardsCommand implements Runnable {
  private static final int QUERY_HEADS = 8;
  private static final int KEY_HEADS = 2;
  private static final int HEAD_SIZE = 128;
  private static final int MOST_TOKENS = 1 << 20;

  // Both sides round to bf16: the weights and the output, and here also the parts.
  private static final double OUTPUT_LIMIT = 4 * 0x1p-8;
  private static final double LSE_LIMIT = 1e-3;

  @Spec private CommandSpec spec;

  @Option(names = "--tokens", paramLabel = "N", description = "The length. Default: 2048.")
  private int tokens = 2048;

  @Option(names = "--shards", paramLabel = "N", description = "How many shards. Default: 4.")
  private int shards = 4;

  @Mixin private DeviceOptions deviceOptions;

  @Override
  public void run() {
    requireWithin(spec, "--tokens", tokens, MOST_TOKENS);
    requireWithin(spec, "--shards", shards, tokens);
    Device device = deviceOptions.select();
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      Tensor q = stream.tensor(BF16, 1, tokens, QUERY_HEADS, HEAD_SIZE);
      Tensor k = stream.tensor(BF16, 1, tokens, KEY_HEADS, HEAD_SIZE);
      Tensor v = stream.tensor(BF16, 1, tokens, KEY_HEADS, HEAD_SIZE);
      numbers.fill(q);
      numbers.fill(k);
      numbers.fill(v);

      AttentionResult whole = Attention.causal().forward(stream, q, k, v);
      double outputError = 0;
      double lseError = 0;
      for (int i = 0; i < shards; i++) {
        try (AttentionResult merged = attend(stream, i, shard(q, i), k, v)) {
          outputError = Math.max(outputError, worstRow(merged.output(), shard(whole.output(), i)));
          lseError = Math.max(lseError, largestGap(merged.lse(), shard(whole.lse(), i)));
        }
      }
      report(device, outputError, lseError);
    }
  }

  /** Attends shard i of the queries to each shard of keys that it sees, and merges the results. */
  private AttentionResult attend(DeviceStream stream, int i, Tensor queries, Tensor k, Tensor v) {
    long length = queries.size(1);
    try (AttentionResult parts =
        AttentionResult.of(
            stream.tensor(BF16, i + 1, 1, length, QUERY_HEADS, HEAD_SIZE),
            stream.tensor(FP32, i + 1, 1, length, QUERY_HEADS))) {
      for (int j = 0; j <= i; j++) {
        // The diagonal says where the first query stands, counted from this shard's first key.
        Attention.causal()
            .diagonal(start(i) - start(j))
            .forward(
                stream,
                AttentionInputs.of(queries, shard(k, j), shard(v, j)),
                AttentionResult.of(parts.output().select(0, j), parts.lse().select(0, j)));
      }
      return Softmax.merge(stream, parts);
    }
  }

  private long start(int shard) {
    return (long) tokens * shard / shards;
  }

  private Tensor shard(Tensor sequence, int i) {
    return sequence.slice(1, start(i), start(i + 1));
  }

  /** Returns the largest relative difference between two outputs, for any query and head. */
  private static double worstRow(Tensor actual, Tensor expected) {
    return Deviation.worstRow(actual.toFloatArray(), expected.toFloatArray(), HEAD_SIZE);
  }

  private static double largestGap(Tensor actual, Tensor expected) {
    float[] a = actual.toFloatArray();
    float[] b = expected.toFloatArray();
    double largest = 0;
    for (int i = 0; i < b.length; i++) {
      largest = Math.max(largest, Math.abs(a[i] - b[i]));
    }
    return largest;
  }

  private void report(Device device, double outputError, double lseError) {
    PrintWriter out = spec.commandLine().getOut();
    out.println(Text.describe(device));
    out.println(
        Text.format(
            "%s in %s: %s of attention and %s",
            Text.count(tokens, "token"),
            Text.count(shards, "shard"),
            Text.count(shards * (shards + 1L) / 2, "call"),
            Text.count(shards, "merge")));
    String errors =
        Text.format(
            "the worst row differs by %.1e of its size, and lse by %.1e", outputError, lseError);
    if (!(outputError <= OUTPUT_LIMIT && lseError <= LSE_LIMIT)) {
      throw new IllegalStateException("wrong result: " + errors);
    }
    out.println("Equal to the unsharded result within bf16's rounding: " + errors);
  }
}
