package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.util.List;
import java.util.stream.IntStream;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.Test;

class ShardingTest {
  @Test
  void aBalancedShardHasAnEarlyAndALatePiece() {
    assertThat(Sharding.balanced(8, 2).positions(0)).containsExactly(0, 1, 6, 7);
    assertThat(Sharding.balanced(8, 2).positions(1)).containsExactly(2, 3, 4, 5);
    assertThat(Sharding.contiguous(8, 3).positions(1)).containsExactly(2, 3, 4);
  }

  @Test
  void shardsHoldTheirPositionsAndJoinToTheWhole() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      for (int tokens = 1; tokens <= 20; tokens++) {
        int[] counting = IntStream.range(0, tokens).toArray();
        Tensor whole = stream.tensor(INT32, 1, tokens).copyFrom(counting);
        for (Sharding sharding :
            List.of(Sharding.balanced(tokens, 3), Sharding.contiguous(tokens, 4))) {
          List<Tensor> shards =
              IntStream.range(0, sharding.ranks())
                  .mapToObj(r -> sharding.shard(stream, whole, r))
                  .toList();
          for (int rank = 0; rank < shards.size(); rank++) {
            assertThat(shards.get(rank).toIntArray()).isEqualTo(sharding.positions(rank));
          }
          assertThat(sharding.join(stream, shards).toIntArray()).isEqualTo(counting);
        }
      }
    }
  }

  @Test
  void theLongestSequenceDoesNotOverflow() {
    Sharding sharding = Sharding.balanced(Integer.MAX_VALUE, 7);
    assertThat(IntStream.range(0, 7).mapToLong(sharding::length).sum())
        .isEqualTo(Integer.MAX_VALUE);
  }

  @Test
  void refusesBadArguments() {
    Sharding sharding = Sharding.contiguous(4, 2);
    assertRefused(() -> Sharding.balanced(0, 2), "tokens is 0");
    assertRefused(() -> Sharding.balanced(4, 0), "ranks is 0");
    assertRefused(() -> sharding.length(2), "rank is 2; expected 0 to 1");
    assertRefused(() -> sharding.documents(1, 2), "have 3 tokens; expected 4");
    assertRefused(() -> sharding.documents(5, -1), "document 1 has -1 tokens");
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor half = stream.tensor(FP32, 1, 2, 3);
      assertRefused(() -> sharding.shard(stream, half, 0), "expected [B, 4, ...]");
      assertRefused(() -> sharding.join(stream, List.of(half)), "1 shards; expected 2");
      assertRefused(() -> sharding.join(stream, List.of(half, half.slice(2, 0, 1))), "shard 1 is");
    }
  }

  private static void assertRefused(ThrowingCallable call, String message) {
    assertThatIllegalArgumentException().isThrownBy(call).withMessageContaining(message);
  }
}
