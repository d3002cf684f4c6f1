package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;

/** What a step sends of a wide page table. */
class TableMirrorTest {
  private static final int ROWS = 6;
  private static final int WIDTH = 3000;

  private final PagePool pool = new PagePool(ROWS * WIDTH, 2, PagePool.NO_WINDOW, 0);
  private final TableMirror mirror = new TableMirror(ROWS, WIDTH);
  private final List<Chain> chains =
      new ArrayList<>(Stream.generate(() -> pool.open(0)).limit(ROWS).toList());
  private final int[] device = new int[ROWS * WIDTH];

  @Test
  void sendsOnlyWhatHasChanged() {
    pool.grow(chains, new int[] {1001, 1001, 1001, 1001, 1001, 1001});
    assertThat(update()).as("neighbours travel together").hasSize(1);
    pool.grow(chains, new int[] {1, 1, 1, 1, 1, 1});
    assertThat(update()).isEmpty();
    pool.grow(chains, new int[] {1, 0, 0, 0, 0, 3});
    assertThat(update()).containsExactly(1, 2);
    chains.set(2, pool.fork(chains.get(2)));
    assertThat(update()).as("a fork has the same pages").isEmpty();
  }

  @Test
  void followsAnyChange() {
    Random random = new Random(5);
    Arrays.fill(device, -1);
    for (int round = 0; round < 2000; round++) {
      int row = random.nextInt(ROWS);
      Chain chain = chains.get(row);
      switch (random.nextInt(4)) {
        case 0 -> Collections.swap(chains, row, random.nextInt(ROWS));
        case 1 -> pool.truncate(chain, random.nextInt(chain.length() + 1));
        case 2 -> {
          chains.set(row, pool.fork(chains.get(random.nextInt(ROWS))));
          pool.truncate(chain, 0);
        }
        default -> pool.grow(List.of(chain), new int[] {random.nextInt(50)});
      }
      if (random.nextBoolean()) {
        update();
      }
    }
  }

  /** Checks the device's table after an update, and returns the size of each upload. */
  private List<Integer> update() {
    List<Integer> sizes = new ArrayList<>();
    mirror.update(
        chains,
        (entries, from, to) -> {
          System.arraycopy(entries, from, device, from, to - from);
          sizes.add(to - from);
        });
    for (int row = 0; row < ROWS; row++) {
      Chain chain = chains.get(row);
      assertThat(Arrays.copyOfRange(device, row * WIDTH, row * WIDTH + chain.count()))
          .isEqualTo(Arrays.copyOf(chain.pages(), chain.count()));
    }
    return sizes;
  }
}
