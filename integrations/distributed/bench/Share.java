import static org.flashattn.DataType.BF16;

import java.time.Duration;
import java.util.List;
import java.util.function.Supplier;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.distributed.Group;
import org.flashattn.distributed.Message;
import org.flashattn.distributed.NcclId;
import org.flashattn.distributed.NcclTransport;
import org.flashattn.distributed.ShardInputs;
import org.flashattn.distributed.ShardedAttention;
import org.flashattn.distributed.Sharding;
import org.flashattn.distributed.ThreadRanks;
import org.flashattn.distributed.Transport;
import org.flashattn.samples.examples.RandomTensors;

/**
 * Times one rank's share of a causal ring on one device, with its transfers looped back to itself,
 * against its part of the unsharded call. Arguments: DEVICE TOKENS RANKS. See docs/distributed.md.
 */
public final class Share {
  private static final Duration TIMEOUT = Duration.ofMinutes(10);
  private static final Attention CAUSAL = Attention.causal();
  private static final int RUNS = 4;

  /** Rank 0 of several, which receives whatever it sends. */
  private static final class Loop implements Transport {
    private final Transport alone;
    private final int size;
    private long peakBytes;

    Loop(Transport alone, int size) {
      this.alone = alone;
      this.size = size;
    }

    @Override
    public int rank() {
      return 0;
    }

    @Override
    public int size() {
      return size;
    }

    @Override
    public DeviceStream stream() {
      return alone.stream();
    }

    @Override
    public Transfer start(List<Message> sends, List<Message> receives) {
      peakBytes = Math.max(peakBytes, stream().allocatedBytes());
      return alone.start(toSelf(sends), toSelf(receives));
    }

    @Override
    public void abort(String reason) {
      alone.abort(reason);
    }

    @Override
    public void close() {
      alone.close();
    }

    private static List<Message> toSelf(List<Message> messages) {
      return messages.stream().map(message -> new Message(0, message.tensor())).toList();
    }
  }

  private record Layer(Tensor q, Tensor k, Tensor v, AttentionResult dOut) {
    static Layer of(DeviceStream stream, RandomTensors random, int tokens) {
      return new Layer(
          random.fill(stream.tensor(BF16, 1, tokens, 32, 128)),
          random.fill(stream.tensor(BF16, 1, tokens, 8, 128)),
          random.fill(stream.tensor(BF16, 1, tokens, 8, 128)),
          AttentionResult.of(random.fill(stream.tensor(BF16, 1, tokens, 32, 128))));
    }
  }

  public static void main(String[] args) throws Exception {
    if (args.length != 3 || Integer.parseInt(args[1]) % (2 * Integer.parseInt(args[2])) != 0) {
      throw new IllegalArgumentException("expected DEVICE TOKENS RANKS, in 2 * RANKS even pieces");
    }
    Device device = Device.of(args[0]);
    int tokens = Integer.parseInt(args[1]);
    int ranks = Integer.parseInt(args[2]);
    try (DeviceStream plain = device.newStream();
        DeviceStream stream = device.newStream()) {
      RandomTensors random = new RandomTensors(plain);
      Layer whole = Layer.of(plain, random, tokens);
      AttentionInputs all = AttentionInputs.of(whole.q, whole.k, whole.v);
      AttentionResult result = CAUSAL.forward(plain, all);
      double forward = fastest(plain, () -> CAUSAL.forward(plain, all));
      double backward = fastest(plain, () -> CAUSAL.backward(plain, all, result, whole.dOut));

      Loop loop =
          new Loop(
              device.isCpu()
                  ? new ThreadRanks(1, TIMEOUT).join(stream, 0)
                  : NcclTransport.connect(stream, 0, 1, NcclId.create(), TIMEOUT),
              ranks);
      try (Group group = new Group(loop)) {
        Layer shard = Layer.of(stream, random, tokens / ranks);
        ShardInputs own = ShardInputs.of(shard.q, shard.k, shard.v);
        ShardedAttention ring = group.ring(CAUSAL, Sharding.balanced(tokens, ranks));
        report("Forward", fastest(stream, () -> ring.forward(own)), forward / ranks, loop);
        AttentionResult part = ring.forward(own);
        double seconds = fastest(stream, () -> ring.backward(own, part, shard.dOut));
        report("Backward", seconds, backward / ranks, loop);
      }
    }
  }

  private static double fastest(DeviceStream stream, Supplier<AutoCloseable> call)
      throws Exception {
    long least = Long.MAX_VALUE;
    for (int run = 0; run < RUNS; run++) {
      stream.synchronize();
      long start = System.nanoTime();
      call.get().close();
      stream.synchronize();
      least = Math.min(least, System.nanoTime() - start);
    }
    return least / 1e9;
  }

  private static void report(String pass, double seconds, double ideal, Loop loop) {
    System.out.printf(
        "%-8s %.1f ms, %.3f times its part of the unsharded call; %.1f MiB at the peak%n",
        pass, 1e3 * seconds, seconds / ideal, loop.peakBytes / 0x1p20);
  }
}
