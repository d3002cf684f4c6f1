package org.flashattn.samples;

import static org.flashattn.DataType.BF16;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.function.UnaryOperator;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.distributed.Group;
import org.flashattn.distributed.NcclId;
import org.flashattn.distributed.NcclTransport;
import org.flashattn.distributed.ShardInputs;
import org.flashattn.distributed.ShardedAttention;
import org.flashattn.distributed.Sharding;
import org.flashattn.distributed.ThreadRanks;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Difference;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.testkit.Window;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;

/** Runs a layer's forward and backward on several ranks, and compares with the unsharded calls. */
@Command(
    name = "ring",
    description = {
      "Run causal attention and its backward on several ranks, and compare with the whole.",
      "On NVIDIA GPUs the ranks are JVMs that use NCCL. On other devices they are threads."
    })
final class RingCommand extends ExampleCommand {
  private static final Attention ATTENTION = Attention.causal();
  private static final int MOST_RANKS = 64;
  private static final int MOST_TOKENS = 1 << 19;

  @Option(names = "--ranks", paramLabel = "N", description = "How many ranks. Default: 2.")
  private int ranks = 2;

  @Option(names = "--tokens", paramLabel = "N", description = "The length. Default: 2048.")
  private int tokens = 2048;

  @Option(names = "--all-to-all", description = "Trade tokens for heads, in place of the ring.")
  private boolean allToAll;

  @Option(
      names = "--timeout",
      paramLabel = "SECONDS",
      description = "How long a rank waits for another. Default: 120.")
  private int seconds = 120;

  @Option(
      names = "--rank",
      paramLabel = "R",
      description = "Be just this rank, from 0, over NCCL. It is for a launcher.")
  private Integer rank;

  @Option(
      names = "--id-file",
      paramLabel = "FILE",
      description = "With --rank: a new path that all ranks see, for NCCL's id.")
  private Path idFile;

  /** The unsharded calls. Their numbers are the same in every JVM. */
  private record Whole(
      Activations x, Tensor dOut, AttentionResult result, AttentionGradients gradients) {}

  @Override
  void validate() {
    requireWithin("--ranks", ranks, MOST_RANKS);
    requireWithin("--tokens", tokens, MOST_TOKENS);
    requireWithin("--timeout", seconds, 24 * 3600);
    require((rank == null) == (idFile == null), "--rank and --id-file go together");
    require(
        rank == null || (rank >= 0 && rank < ranks),
        "--rank is " + rank + "; expected 0 to " + (ranks - 1));
  }

  @Override
  void run(DeviceStream stream) {
    Device device = stream.device();
    Duration timeout = Duration.ofSeconds(seconds);
    try {
      if (rank != null) {
        runMember(stream, timeout);
        return;
      }
      boolean threads = device.isCpu() || device.backend() == Backend.ROCM;
      print(
          "Work",
          "%s on %s, %s",
          Text.count(tokens, "token"),
          Text.count(ranks, threads ? "thread" : "JVM"),
          allToAll ? "all to all" : "in a ring");
      if (threads) {
        Whole whole = computeWhole(stream);
        new ThreadRanks(ranks, timeout)
            .run(device, group -> compare(group, whole))
            .forEach(this::report);
      } else {
        List<String> options =
            List.of("--tokens=" + tokens, "--timeout=" + seconds, "--all-to-all=" + allToAll);
        RankProcesses.run(device, ranks, options);
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    print("Result", "Equal to the unsharded one within bf16's rounding");
  }

  private void runMember(DeviceStream stream, Duration timeout) throws IOException {
    NcclId id = NcclId.throughFile(idFile, rank, timeout);
    try (Group group = new Group(NcclTransport.connect(stream, rank, ranks, id, timeout))) {
      report(compare(group, computeWhole(stream)));
    }
  }

  private void report(String line) {
    print("Rank", "%s", line);
  }

  private Whole computeWhole(DeviceStream stream) {
    int keyHeads = allToAll ? ranks : 2;
    Shape shape = Shape.dense(1, tokens, 4 * keyHeads, keyHeads, 128, Window.CAUSAL);
    RandomTensors random = new RandomTensors(stream);
    Activations x = Activations.allocate(stream, shape, BF16).fill(random);
    Tensor dOut = random.fill(stream.tensor(BF16, x.q().shape()));
    AttentionInputs inputs = AttentionInputs.of(x.q(), x.k(), x.v());
    AttentionResult result = ATTENTION.forward(stream, inputs);
    AttentionGradients gradients =
        ATTENTION.backward(stream, inputs, result, AttentionResult.of(dOut));
    stream.synchronize();
    return new Whole(x, dOut, result, gradients);
  }

  /** What each rank does. It throws if its shard of a result differs. */
  private String compare(Group group, Whole whole) {
    Sharding sharding = Sharding.balanced(tokens, ranks);
    UnaryOperator<Tensor> mine = tensor -> sharding.shard(group.stream(), tensor, group.rank());
    ShardedAttention attention =
        allToAll ? group.allToAll(ATTENTION, sharding) : group.ring(ATTENTION, sharding);
    Activations x = whole.x();
    ShardInputs inputs = ShardInputs.of(mine.apply(x.q()), mine.apply(x.k()), mine.apply(x.v()));

    AttentionResult result = attention.forward(inputs);
    AttentionGradients gradients =
        attention.backward(inputs, result, AttentionResult.of(mine.apply(whole.dOut())));

    return Text.format(
        "%d has %s, whose worst rows differ by: out %.1e, lse %.1e, dq %.1e, dk %.1e, dv %.1e",
        group.rank(),
        Text.count(sharding.length(group.rank()), "token"),
        Difference.checkOutput(result.output(), mine.apply(whole.result().output())),
        Difference.checkLse(result.lse(), mine.apply(whole.result().lse())),
        Difference.checkGradient("dq", gradients.q(), mine.apply(whole.gradients().q())),
        Difference.checkGradient("dk", gradients.k(), mine.apply(whole.gradients().k())),
        Difference.checkGradient("dv", gradients.v(), mine.apply(whole.gradients().v())));
  }
}
