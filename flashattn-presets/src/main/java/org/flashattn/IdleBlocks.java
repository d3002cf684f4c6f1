package org.flashattn;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.NavigableMap;
import java.util.Set;
import java.util.TreeMap;
import java.util.function.Predicate;

/** The blocks that a pool keeps for new tensors, by their home and size, and by their age. */
final class IdleBlocks {
  // In each queue, the blocks that other streams may still use come last, the latest at the end.
  private final Map<DeviceStream, NavigableMap<Long, Deque<Block>>> byHome = new HashMap<>();
  private final Set<Block> oldestFirst = new LinkedHashSet<>();
  private long bytes;

  synchronized long bytes() {
    return bytes;
  }

  /** Adds a block, and returns the oldest ones that have to go to keep the limit. */
  synchronized List<Block> add(Block block, long limit) {
    Deque<Block> alike =
        byHome
            .computeIfAbsent(block.home, home -> new TreeMap<>())
            .computeIfAbsent(block.bytes, size -> new ArrayDeque<>(2));
    if (block.hasPendingWork()) {
      alike.addLast(block);
    } else {
      alike.addFirst(block);
    }
    oldestFirst.add(block);
    bytes += block.bytes;
    List<Block> evicted = new ArrayList<>();
    while (bytes > limit) {
      evicted.add(remove(oldestFirst.iterator().next()));
    }
    return evicted;
  }

  /** Removes the smallest block within a range of sizes that nobody else uses; null if none. */
  synchronized Block take(DeviceStream home, long least, long most) {
    for (Deque<Block> alike : within(home, least, most).values()) {
      if (alike.getFirst().isIdle()) {
        return remove(alike.getFirst());
      }
    }
    return null;
  }

  synchronized boolean has(DeviceStream home, long least, long most) {
    return !within(home, least, most).isEmpty();
  }

  synchronized List<Block> takeAll(Predicate<Block> wanted) {
    List<Block> taken = oldestFirst.stream().filter(wanted).toList();
    taken.forEach(this::remove);
    return taken;
  }

  private Map<Long, Deque<Block>> within(DeviceStream home, long least, long most) {
    NavigableMap<Long, Deque<Block>> sizes = byHome.get(home);
    return sizes == null ? Map.of() : sizes.subMap(least, true, most, true);
  }

  private Block remove(Block block) {
    NavigableMap<Long, Deque<Block>> sizes = byHome.get(block.home);
    Deque<Block> alike = sizes.get(block.bytes);
    if (alike.getFirst().equals(block)) {
      alike.removeFirst();
    } else {
      alike.removeLastOccurrence(block);
    }
    if (alike.isEmpty()) {
      sizes.remove(block.bytes);
    }
    if (sizes.isEmpty()) {
      byHome.remove(block.home);
    }
    oldestFirst.remove(block);
    bytes -= block.bytes;
    return block;
  }
}
