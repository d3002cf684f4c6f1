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
    if (bytes <= limit) {
      return List.of();
    }
    List<Block> evicted = new ArrayList<>();
    while (bytes > limit) {
      evicted.add(remove(oldestFirst.iterator().next()));
    }
    return evicted;
  }

  /** Removes the smallest block within a range of sizes that nobody else uses; null if none. */
  synchronized Block take(DeviceStream home, long least, long most) {
    for (Block block = first(home, least, most);
        block != null;
        block = first(home, block.bytes + 1, most)) {
      if (block.isIdle()) {
        return remove(block);
      }
    }
    return null;
  }

  synchronized boolean has(DeviceStream home, long least, long most) {
    return first(home, least, most) != null;
  }

  synchronized List<Block> takeAll() {
    List<Block> taken = List.copyOf(oldestFirst);
    oldestFirst.clear();
    byHome.clear();
    bytes = 0;
    return taken;
  }

  /** Looks at no other stream's blocks, since a stream may live for just one copy. */
  synchronized List<Block> takeAllOf(DeviceStream home) {
    NavigableMap<Long, Deque<Block>> sizes = byHome.get(home);
    if (sizes == null) {
      return List.of();
    }
    List<Block> taken = sizes.values().stream().flatMap(Deque::stream).toList();
    taken.forEach(this::remove);
    byHome.remove(home);
    return taken;
  }

  /** The first of the smallest blocks within a range of sizes; null if there is none. */
  private Block first(DeviceStream home, long least, long most) {
    NavigableMap<Long, Deque<Block>> sizes = byHome.get(home);
    Map.Entry<Long, Deque<Block>> alike = sizes == null ? null : sizes.ceilingEntry(least);
    return alike == null || alike.getKey() > most ? null : alike.getValue().getFirst();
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
    oldestFirst.remove(block);
    bytes -= block.bytes;
    return block;
  }
}
