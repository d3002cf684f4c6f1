package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;

import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.distributed.Layer.Kind;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** What the ring costs: its work, its steps and its memory. */
class RingTest {
  @Test
  void everyRankHasTheSameCausalWorkAtEveryStep() {
    long piece = 16_384;
    RingSchedule schedule = schedule(Attention.causal(), Sharding.balanced(262_144, 8));
    for (int rank = 0; rank < 8; rank++) {
      for (int step = 0; step < 8; step++) {
        // A block on the diagonal is a triangle.
        long scores =
            schedule.blocks(rank, step).stream()
                .mapToLong(
                    it -> it.queries().length() * it.keys().length() / (it.isOnDiagonal() ? 2 : 1))
                .sum();
        assertThat(scores).isEqualTo(2 * piece * piece);
      }
    }
  }

  @Test
  void aShortWindowEndsTheRingEarly() {
    Sharding sharding = Sharding.contiguous(800, 8);
    assertThat(
            IntStream.of(0, 1, 100, 101)
                .map(left -> schedule(Attention.causal().windowLeft(left), sharding).steps()))
        .containsExactly(1, 2, 2, 3);
    assertThat(schedule(Attention.causal().windowLeft(10), sharding).blocks(3, 1))
        .containsExactly(new Block(new Span(0, 10), new Span(90, 100), 10, List.of()));
  }

  @Test
  void theBuffersForTransfersHoldTwoShards() {
    for (int ranks : new int[] {2, 8}) {
      Sharding sharding = Sharding.balanced(512 * ranks, ranks);
      Layer layer =
          new Layer(
              new Random(1), BF16, new Layer.Sizes(1, 1, 1, 16, 16), Scoring.causal(), sharding);
      long keysAndValues = 2 * 512 * 16 * 2;
      List<Long> freed =
          Layer.onRanks(
              ranks,
              group -> {
                group.ring(Attention.causal(), sharding).forward(layer.inputs(group));
                long before = group.stream().allocatedBytes();
                group.close();
                return before - group.stream().allocatedBytes();
              });
      // Each rank also has a KiB for the terms of each.
      assertThat(freed).containsOnly(2 * keysAndValues + 1024L * ranks);
    }
  }

  @ParameterizedTest
  @EnumSource
  void repeatedCallsLeakNothingAndGiveTheSameBits(Kind kind) {
    Sharding sharding = Sharding.balanced(37, 3);
    Layer layer = Layer.small(sharding);
    Layer.onRanks(
        3,
        group -> {
          DeviceStream stream = group.stream();
          ShardedAttention attention = kind.of(group, Attention.causal().deterministic(), sharding);
          ShardInputs inputs = layer.inputs(group);
          AttentionResult gradient = layer.gradient(group);
          float[][] dk = new float[3][];
          long[] bytes = new long[dk.length];
          for (int i = 0; i < dk.length; i++) {
            try (AttentionResult result = attention.forward(inputs);
                var gradients = attention.backward(inputs, result, gradient)) {
              dk[i] = gradients.k().toFloatArray();
            }
            bytes[i] = stream.allocatedBytes();
          }
          assertThat(bytes).containsOnly(bytes[0]);
          return assertThat(dk[2]).isEqualTo(dk[0]);
        });
  }

  private static RingSchedule schedule(Attention attention, Sharding sharding) {
    return new RingSchedule(sharding, Options.of(attention, "the ring"));
  }
}
