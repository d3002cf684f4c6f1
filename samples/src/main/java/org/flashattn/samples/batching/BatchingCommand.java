package org.flashattn.samples.batching;

import java.util.SplittableRandom;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import picocli.CommandLine.Command;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;
import picocli.CommandLine.Spec;

/** Feeds a server with requests of random lengths, and reports on it. */
@Command(
    name = "batching",
    description = {
      "Serve synthetic requests with continuous batching.",
      "Requests join and leave a paged cache while the decoding step replays as one CUDA graph."
          + " On the CPU the model is smaller and there is no graph."
    })
public final class BatchingCommand implements Runnable {
  private static final int MAX_SEQUENCES = 1024;
  private static final int PROGRESS_LINES = 8;

  @Spec private CommandSpec spec;

  @Mixin private DeviceOptions deviceOptions;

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
  public void run() {
    if (requests < 1) {
      throw new ParameterException(
          spec.commandLine(), "--requests is " + requests + "; expected at least 1");
    }
    if (maxSequences != null && (maxSequences < 1 || maxSequences > MAX_SEQUENCES)) {
      throw new ParameterException(
          spec.commandLine(),
          "--max-sequences is " + maxSequences + "; expected 1 to " + MAX_SEQUENCES);
    }
    Device device = deviceOptions.select();
    Workload sizes = Workload.suiting(device);
    int batchSize = maxSequences != null ? maxSequences : device.isCpu() ? 8 : 64;
    print("Device", Text.describe(device));
    print(
        "Model",
        Text.format(
            "%d layers, %d query and %d key heads of size %d, bf16",
            sizes.layers(), sizes.queryHeads(), sizes.keyHeads(), sizes.headSize()));
    try (DeviceStream stream = device.newStream()) {
      SyntheticModel model = new SyntheticModel(stream, sizes, sizes.maxPrompt() + MAX_SEQUENCES);
      Checker checker = new Checker(model);
      try (Server server = new Server(stream, model, checker, batchSize)) {
        print("Step", Text.count(batchSize, "slot") + ", " + server.describeDecoding());
        serve(server, sizes, checker);
        print("Checked", checker.summary());
        print("Cache", server.availablePages() + " of " + server.pages() + " pages free");
      }
    }
  }

  private void serve(Server server, Workload sizes, Checker checker) {
    SplittableRandom random = new SplittableRandom(4);
    Arrival next = Arrival.draw(random, sizes);
    int admitted = 0;
    int reported = 0;
    long promptTokens = 0;
    long decodedTokens = 0;
    long steps = 0;
    long start = System.nanoTime();
    while (admitted < requests || server.active() > 0) {
      while (admitted < requests && server.hasRoomFor(next.length())) {
        server.admit(next.prompt(), next.length());
        admitted++;
        promptTokens += next.prompt();
        next = Arrival.draw(random, sizes);
      }
      decodedTokens += server.active();
      server.decode();
      steps++;
      int done = admitted - server.active();
      if (done - reported >= Math.max(1, requests / PROGRESS_LINES)) {
        reported = done;
        print(
            "",
            Text.format(
                "step %d: %d done, %d decoding, %d waiting, %d pages free",
                steps, done, server.active(), requests - admitted, server.availablePages()));
      }
    }
    double seconds = (System.nanoTime() - start - checker.nanos()) / 1e9;
    print(
        "Served",
        Text.format(
            "%s in %.2f s: %d prompt tokens, and %d decoded in %d steps",
            Text.count(requests, "request"), seconds, promptTokens, decodedTokens, steps));
    print(
        "Speed",
        Text.format("%.0f decoded tokens/s, the prompts' time included", decodedTokens / seconds));
  }

  private void print(String subject, String text) {
    spec.commandLine().getOut().println(Text.format("%-7s %s", subject, text));
  }

  /** A waiting request: the length of its prompt, and its length with the answer. */
  private record Arrival(int prompt, int length) {
    static Arrival draw(SplittableRandom random, Workload sizes) {
      int prompt = 1 + random.nextInt(sizes.maxPrompt());
      return new Arrival(prompt, prompt + 1 + random.nextInt(sizes.maxAnswer()));
    }
  }
}
