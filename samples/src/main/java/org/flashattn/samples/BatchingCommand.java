package org.flashattn.samples;

import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.BatchingCheck;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.Batching;
import org.flashattn.samples.examples.BatchingModel;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;

/** Runs {@link Batching}, checks sampled outputs, and reports on its progress. */
@Command(
    name = "batching",
    description = {
      "Serve synthetic requests with continuous batching.",
      "Requests join and leave a paged cache while the decoding step replays as one CUDA graph."
          + " They share cached prefixes, and are swapped to host memory when the cache is full."
          + " On the CPU the model is smaller and there is no graph."
    })
final class BatchingCommand extends ExampleCommand {
  private static final int MOST_SEQUENCES = 1024;
  private static final int PROGRESS_LINES = 8;

  @Option(
      names = "--requests",
      paramLabel = "N",
      description = "How many requests to serve. Default: 512.")
  private int requests = 512;

  @Option(
      names = "--max-sequences",
      paramLabel = "N",
      description = "The most requests that decode together. Default: 64 on a GPU, 8 on the CPU.")
  private Integer maxSequences;

  @Override
  void validate() {
    requireWithin("--requests", requests, Integer.MAX_VALUE);
    requireWithin("--max-sequences", maxSequences, MOST_SEQUENCES);
  }

  @Override
  void run(DeviceStream stream) {
    int slots = maxSequences != null ? maxSequences : stream.device().isCpu() ? 8 : 64;
    BatchingModel model = BatchingModel.suiting(stream);
    print(
        "Model",
        "%d layers, %d query and %d key heads of size %d, bf16",
        model.layers(),
        model.queryHeads(),
        model.keyHeads(),
        model.headSize());
    try (Batching server = new Batching(stream, model, slots)) {
      print("Step", "%s, %s", Text.count(slots, "slot"), server.describeDecoding());
      Tally tally = new Tally(server, new BatchingCheck(model));
      long start = System.nanoTime();
      server.serve(requests, tally);
      tally.report((System.nanoTime() - start - tally.checkingNanos) / 1e9);
    }
  }

  private final class Tally implements Batching.Listener {
    private final Batching server;
    private final BatchingCheck check;
    private long checks;
    private long checkingNanos;
    private double largestError;
    private long promptTokens;
    private long cachedTokens;
    private long swaps;
    private long decodedTokens;
    private long steps;
    private int done;
    private int reported;

    Tally(Batching server, BatchingCheck check) {
      this.server = server;
      this.check = check;
    }

    @Override
    public void attended(int[] tokens, Tensor outputs) {
      long start = System.nanoTime();
      largestError = Math.max(largestError, check.errorOfRandomRow(tokens, outputs));
      checks++;
      checkingNanos += System.nanoTime() - start;
    }

    @Override
    public void admitted(int tokens, int cached) {
      promptTokens += tokens;
      cachedTokens += cached;
    }

    @Override
    public void swappedOut() {
      swaps++;
    }

    @Override
    public void decoded(int decoding, int ended) {
      steps++;
      decodedTokens += decoding;
      done += ended;
      if (done - reported >= Math.max(1, requests / PROGRESS_LINES)) {
        reported = done;
        int active = decoding - ended;
        print(
            "",
            "step %d: %d done, %d decoding, %d waiting, %s",
            steps,
            done,
            active,
            requests - done - active,
            server.describeCache());
      }
    }

    void report(double seconds) {
      print(
          "Served",
          "%s in %.2f s: %d prompt tokens, and %d decoded in %d steps",
          Text.count(requests, "request"),
          seconds,
          promptTokens,
          decodedTokens,
          steps);
      print("Reused", "%d of the prompt tokens, from cached prefixes", cachedTokens);
      print("Swapped", "%s to host memory and back", Text.count(swaps, "time"));
      print("Speed", "%.0f decoded tokens/s, the prompts' time included", decodedTokens / seconds);
      print("Checked", "%d rows against plain fp64, largest error %.1e", checks, largestError);
      print("Cache", "%s", server.describeCache());
    }
  }
}
