package org.flashattn;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** The blocks that a pool keeps for new tensors, by their home and size, and by their age. */
final class IdleBlocks {
  /**
   * Blocks of one size. Those that other streams may still use come last, the latest at the end.
   */
  private record Bin(long bytes, Deque<Block> blocks) {}

  // By ascending size. A bin that runs empty stays until another is made, as its blocks tend to
  // come back. Unlike a TreeMap, this leaves no garbage.
  private final Map<DeviceStream, List<Bin>> byHome = new HashMap<>();
  private final Set<Block> oldestFirst = new LinkedHashSet<>();
  private long bytes;

  synchronized long bytes() {
    return bytes;
  }

  /** Adds a block, and returns the oldest ones that have to go to keep the limit. */
  synchronized List<Block> add(Block block, long limit) {
    if (block.hasPendingWork()) {
      binOf(block).addLast(block);
    } else {
      binOf(block).addFirst(block);
    }
    oldestFirst.add(block);
    bytes += block.bytes;
    if (bytes <= limit) {
      return List.of();
    }
    List<Block> evicted = new ArrayList<>();
    while (bytes > limit) {
      Block oldest = oldestFirst.iterator().next();
      binOf(oldest).removeLastOccurrence(oldest);
      evicted.add(strikeOff(oldest));
    }
    return evicted;
  }

  /** Removes the smallest block within a range of sizes that nobody else uses; null if none. */
  synchronized Block take(DeviceStream home, long least, long most) {
    List<Bin> bins = byHome.getOrDefault(home, List.of());
    for (int i = countBelow(bins, least); i < bins.size() && bins.get(i).bytes() <= most; i++) {
      Deque<Block> alike = bins.get(i).blocks();
      if (!alike.isEmpty() && alike.getFirst().isIdle()) {
        return strikeOff(alike.removeFirst());
      }
    }
    return null;
  }

  synchronized boolean has(DeviceStream home, long least, long most) {
    List<Bin> bins = byHome.getOrDefault(home, List.of());
    return bins.subList(countBelow(bins, least), countBelow(bins, most + 1)).stream()
        .anyMatch(bin -> !bin.blocks().isEmpty());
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
    List<Block> taken = new ArrayList<>();
    byHome.getOrDefault(home, List.of()).forEach(bin -> taken.addAll(bin.blocks()));
    byHome.remove(home);
    taken.forEach(this::strikeOff);
    return taken;
  }

  private Deque<Block> binOf(Block block) {
    List<Bin> bins = byHome.computeIfAbsent(block.home, home -> new ArrayList<>());
    int index = countBelow(bins, block.bytes);
    if (index < bins.size() && bins.get(index).bytes() == block.bytes) {
      return bins.get(index).blocks();
    }
    bins.removeIf(bin -> bin.blocks().isEmpty());
    Bin bin = new Bin(block.bytes, new ArrayDeque<>(2));
    bins.add(countBelow(bins, block.bytes), bin);
    return bin.blocks();
  }

  private static int countBelow(List<Bin> bins, long bytes) {
    int low = 0;
    int high = bins.size();
    while (low < high) {
      int middle = (low + high) >>> 1;
      if (bins.get(middle).bytes() < bytes) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  /** Follows a block's leaving its bin. */
  private Block strikeOff(Block block) {
    oldestFirst.remove(block);
    bytes -= block.bytes;
    return block;
  }
}
