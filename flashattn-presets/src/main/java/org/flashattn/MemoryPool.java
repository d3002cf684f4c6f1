package org.flashattn;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;

/**
 * Keeps the blocks of closed tensors for new ones, so that neither calls the driver. A device has
 * one pool of its own memory, and a GPU another of pinned host memory.
 *
 * <p>A block has just the size that was asked for, so that weights and caches waste nothing. Only
 * where a kept block was a little too small is the next one rounded up, for sizes that vary.
 */
final class MemoryPool {
  private static final long CPU_LIMIT = 128 << 20;
  private static final int SHARE_OF_GPU = 32;
  private static final long LEAST_STEP = 512;
  // The driver tells of a graph's end a little late, on a thread of its own.
  private static final int WAITS_FOR_GRAPHS = 20;
  private static final long GRAPH_WAIT_NANOS = TimeUnit.MILLISECONDS.toNanos(5);

  private record Kind(Device device, boolean pinned) {}

  private static final Map<Kind, MemoryPool> POOLS = new ConcurrentHashMap<>();

  private final Device device;
  private final boolean pinned;
  private final long limit;
  private final Allocator allocator;
  private final IdleBlocks idle = new IdleBlocks();
  // Of closed tensors that a graph may still use. They do not count against the limit.
  private final Set<Block> held = ConcurrentHashMap.newKeySet();

  private MemoryPool(Kind kind) {
    device = kind.device();
    pinned = kind.pinned();
    limit = device.isCpu() ? CPU_LIMIT : device.memoryBytes() / SHARE_OF_GPU;
    allocator = new Allocator(device, pinned);
  }

  static MemoryPool of(Device device) {
    return POOLS.computeIfAbsent(new Kind(device, /* pinned= */ false), MemoryPool::new);
  }

  /** The host memory that suits a device's copies best. */
  static MemoryPool onHostFor(Device device) {
    return POOLS.computeIfAbsent(new Kind(device, !device.isCpu()), MemoryPool::new);
  }

  /** The pools of some hardware, under any back end. */
  static List<MemoryPool> allOf(Device device) {
    return POOLS.values().stream().filter(pool -> pool.device.isSameHardware(device)).toList();
  }

  Device device() {
    return device;
  }

  /** The device that holds the memory. */
  Device place() {
    return pinned ? Device.cpu() : device;
  }

  Allocator allocator() {
    return allocator;
  }

  long keptBytes() {
    return idle.bytes() + held.stream().mapToLong(block -> block.bytes).sum();
  }

  /** A block of at least so many bytes, above 0, for a stream whose lock the caller holds. */
  Block take(DeviceStream stream, long bytes) {
    DeviceStream home = pinned ? null : stream;
    // Pinning is slow, and saved sequences come in all sizes.
    long step = Math.max(Long.highestOneBit(bytes) / (pinned ? 1 : 8), LEAST_STEP);
    Block kept = idle.take(home, bytes, bytes + step);
    if (kept != null) {
      return kept;
    }
    freeWhatGraphsLeft();
    long rounded = (bytes + step - 1) / step * step;
    boolean varies = rounded <= limit && idle.has(home, bytes - step, bytes - 1);
    try {
      return allocate(home, varies ? rounded : bytes);
    } catch (DeviceOutOfMemoryException e) {
      return allocateAfterTrimming(home, bytes);
    }
  }

  /** Takes back the block of a closed tensor. */
  void give(Block block) {
    boolean homeless = block.home != null && block.home.isClosed();
    if (!homeless && block.bytes <= limit && block.retire()) {
      List<Block> evicted = idle.add(block, limit);
      if (!evicted.isEmpty()) {
        discard(evicted);
      }
    } else {
      discard(List.of(block));
    }
  }

  /** Frees what is kept for a stream that has been closed. */
  void forget(DeviceStream stream) {
    discard(idle.takeAllOf(stream));
    freeWhatGraphsLeft();
  }

  /** Frees all that is kept, but for what graphs may use. */
  void trim() {
    discard(idle.takeAll());
    freeWhatGraphsLeft();
  }

  /** Frees blocks, each as soon as no graph may use it. */
  private void discard(Collection<Block> blocks) {
    Cleanup cleanup = new Cleanup();
    for (Block block : blocks) {
      cleanup.attempt(block.isHeld() ? () -> held.add(block) : block::free);
    }
    cleanup.finish();
  }

  private void freeWhatGraphsLeft() {
    // Of two threads that find a block, the one that removes it frees it.
    discard(List.copyOf(held).stream().filter(it -> !it.isHeld() && held.remove(it)).toList());
  }

  private Block allocateAfterTrimming(DeviceStream home, long bytes) {
    List<MemoryPool> rivals = allOf(device).stream().filter(it -> it.pinned == pinned).toList();
    for (int waits = 0; ; waits++) {
      rivals.forEach(MemoryPool::trim);
      try {
        return allocate(home, bytes);
      } catch (DeviceOutOfMemoryException e) {
        long forGraphs =
            rivals.stream().flatMap(it -> it.held.stream()).mapToLong(it -> it.bytes).sum();
        if (forGraphs == 0) {
          throw e;
        }
        if (waits == WAITS_FOR_GRAPHS) {
          throw new DeviceOutOfMemoryException(
              "%s; %s bytes of closed tensors stay until the graphs that use them, and their instances, are destroyed"
                  .formatted(e.getMessage(), forGraphs));
        }
        LockSupport.parkNanos(GRAPH_WAIT_NANOS);
      }
    }
  }

  private Block allocate(DeviceStream home, long bytes) {
    long address = allocator.allocate(bytes);
    if (pinned) {
      return new PinnedBlock(this, address, bytes);
    }
    return device.isCpu()
        ? new Block(this, home, address, bytes)
        : new GpuBlock(this, home, address, bytes);
  }
}
