package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.assertj.core.api.Assertions.catchThrowable;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.BadDataException;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Ranks that are threads, of which one fails. */
class FailureTest {
  private static final Sharding SHARDING = Sharding.balanced(24, 3);
  private static final Layer LAYER = Layer.small(SHARDING);

  /** Falls silent at one of its transfers, as a killed process does. */
  private static final class Dying implements Transport {
    private final Transport alive;
    private int transfersLeft;

    Dying(Transport alive, int transfers) {
      this.alive = alive;
      transfersLeft = transfers;
    }

    @Override
    public int rank() {
      return alive.rank();
    }

    @Override
    public int size() {
      return alive.size();
    }

    @Override
    public DeviceStream stream() {
      return alive.stream();
    }

    @Override
    public Transfer start(List<Message> sends, List<Message> receives) {
      if (transfersLeft-- <= 0) {
        throw new UnsupportedOperationException("dead");
      }
      return alive.start(sends, receives);
    }

    @Override
    public void abort(String reason) {}

    @Override
    public void close() {}
  }

  /** Forward has three transfers, its terms among them, and backward five. */
  @ParameterizedTest
  @ValueSource(ints = {0, 2, 5, 7})
  void aRankThatFallsSilentFailsTheOthersAtTheLimit(int transfers) {
    ThreadRanks ranks = new ThreadRanks(3, Duration.ofMillis(500));
    List<CompletableFuture<Throwable>> outcomes =
        IntStream.range(0, 3)
            .mapToObj(
                rank ->
                    CompletableFuture.supplyAsync(
                        () -> catchThrowable(() -> train(ranks, rank, transfers)),
                        task -> new Thread(task).start()))
            .toList();
    assertThat(List.of(outcomes.get(0).join(), outcomes.get(2).join()))
        .allSatisfy(
            it ->
                assertThat(it)
                    .isInstanceOf(RankFailureException.class)
                    .hasMessageContaining("did not answer within 500 ms"));
    assertThat(outcomes.get(1).join()).isNotNull();
  }

  @Test
  void aRankThatLeavesFailsTheOthersAndTheirLaterCalls() {
    Layer.onRanks(
        3,
        group -> {
          for (int call = 0; call < 2 && group.rank() != 1; call++) {
            assertThatThrownBy(() -> forward(group))
                .isInstanceOf(RankFailureException.class)
                .hasMessageContaining("rank 1 has left");
          }
          return group.rank();
        });
  }

  @Test
  void anErrorWithinACallFailsTheOthersAndLeaksNothing() {
    List<Throwable> thrown =
        Layer.onRanks(
            2,
            group -> {
              DeviceStream stream = group.stream();
              Tensor x = stream.tensor(FP32, 1, 1, 1, 4).copyFrom(new float[4]);
              Tensor length = stream.tensor(INT32, 1);
              CacheShard cache = CacheShard.of(x, x, x).keyLengths(length.copyFrom(new int[] {1}));
              group.decode(Attention.causal(), cache).close();
              long before = stream.allocatedBytes();
              length.copyFrom(new int[] {group.rank() == 1 ? 99 : 1});
              Throwable failure = catchThrowable(() -> group.decode(Attention.causal(), cache));
              assertThat(stream.allocatedBytes()).isEqualTo(before);
              return failure;
            });
    assertThat(thrown.get(1)).isInstanceOf(BadDataException.class);
    assertThat(thrown.get(0))
        .isInstanceOf(RankFailureException.class)
        .hasMessageContainingAll("rank 1 failed", "k_len");
  }

  @Test
  void runThrowsTheCauseAndNotItsEffects() {
    RuntimeException cause = new ArithmeticException("in rank 2's program");
    assertThatThrownBy(
            () ->
                Layer.onRanks(
                    3,
                    group -> {
                      if (group.rank() == 2) {
                        throw cause;
                      }
                      return forward(group);
                    }))
        .isSameAs(cause);
    assertThat(cause.getSuppressed()).hasSize(2).hasOnlyElementsOfType(RankFailureException.class);
  }

  @Test
  void refusesBadUse() {
    Consumer<Duration> limit =
        timeout -> new ThreadRanks(1, timeout).run(Device.cpu(), Group::rank);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> limit.accept(Duration.ZERO))
        .withMessageContaining("timeout");
    ThreadRanks ranks = new ThreadRanks(3, Layer.PATIENCE);
    try (DeviceStream stream = Device.cpu().newStream()) {
      Group group = new Group(ranks.join(stream, 0));
      assertThatIllegalArgumentException()
          .isThrownBy(() -> ranks.join(stream, 0))
          .withMessageContaining("already");
      assertThatIllegalArgumentException()
          .isThrownBy(() -> ranks.join(stream, 3))
          .withMessageContaining("rank is 3");
      Tensor strided = stream.tensor(FP32, 2, 3).transpose(0, 1);
      assertThatIllegalArgumentException()
          .isThrownBy(() -> new Message(0, strided))
          .withMessageContaining("packed");
      group.close();
      group.close();
      assertThatIllegalStateException()
          .isThrownBy(() -> forward(group))
          .withMessage("the group is closed");
    }
  }

  private static Object forward(Group group) {
    return group.ring(Attention.causal(), SHARDING).forward(LAYER.inputs(group));
  }

  private static void train(ThreadRanks ranks, int rank, int transfers) {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Transport transport = ranks.join(stream, rank);
      try (Group group = new Group(rank == 1 ? new Dying(transport, transfers) : transport)) {
        ShardedAttention ring = group.ring(Attention.causal(), SHARDING);
        ShardInputs inputs = LAYER.inputs(group);
        ring.backward(inputs, ring.forward(inputs), LAYER.gradient(group));
        // The last transfer of backward does not involve every rank.
        ring.forward(inputs);
      }
    }
  }
}
