package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.Random;
import org.junit.jupiter.api.Test;

/** The pool's index, against a plain list. */
class IdleBlocksTest {
  private static final long LIMIT = 400;

  private final Random random = new Random(3);
  private final IdleBlocks idle = new IdleBlocks();
  private final List<Block> oldestFirst = new ArrayList<>();

  @Test
  void givesTheSmallestThatFitsAndEvictsTheOldest() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      for (int step = 0; step < 20_000; step++) {
        DeviceStream home = random.nextBoolean() ? stream : null;
        int choice = random.nextInt(200);
        if (choice == 0) {
          assertThat(idle.takeAll()).isEqualTo(oldestFirst);
          oldestFirst.clear();
        } else if (choice == 1) {
          List<Block> own = within(home, 0, LIMIT);
          assertThat(idle.takeAllOf(home)).containsExactlyInAnyOrderElementsOf(own);
          oldestFirst.removeAll(own);
        } else if (choice < 100) {
          add(new Block(/* pool= */ null, home, step, 1L + random.nextInt(30)));
        } else {
          long least = 1L + random.nextInt(30);
          take(home, least, least + random.nextInt(5));
        }
        assertThat(idle.bytes()).isEqualTo(bytes());
      }
    }
  }

  private void add(Block block) {
    oldestFirst.add(block);
    List<Block> evicted = new ArrayList<>();
    while (bytes() > LIMIT) {
      evicted.add(oldestFirst.remove(0));
    }
    assertThat(idle.add(block, LIMIT)).isEqualTo(evicted);
  }

  /** Of one size the latest is taken, whose memory is the likeliest to be in a cache. */
  private void take(DeviceStream home, long least, long most) {
    Optional<Block> best =
        within(home, least, most).stream()
            .min(Comparator.<Block>comparingLong(it -> it.bytes).thenComparing(it -> -it.address));
    assertThat(idle.has(home, least, most)).isEqualTo(best.isPresent());
    assertThat(idle.take(home, least, most)).isSameAs(best.orElse(null));
    best.ifPresent(oldestFirst::remove);
  }

  private List<Block> within(DeviceStream home, long least, long most) {
    return oldestFirst.stream()
        .filter(it -> Objects.equals(it.home, home) && least <= it.bytes && it.bytes <= most)
        .toList();
  }

  private long bytes() {
    return oldestFirst.stream().mapToLong(it -> it.bytes).sum();
  }
}
