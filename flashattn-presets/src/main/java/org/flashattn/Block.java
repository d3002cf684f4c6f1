package org.flashattn;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * Memory from the driver, which serves one tensor after another. This class is all that the CPU's
 * needs. Its subclasses follow who may still use a block once its tensor is closed.
 *
 * <p>A block's monitor guards it. A thread may take that while it holds a stream's lock or the
 * pool's monitor, and waits for neither of those while it holds it.
 */
class Block {
  final MemoryPool pool;
  final long address;
  final long bytes;

  /** The stream whose tensors it serves; null if it serves any stream's. */
  final DeviceStream home;

  // For streams other than its home, the end of their work on it.
  private final Map<DeviceStream, Event> pending = new HashMap<>();

  Block(MemoryPool pool, DeviceStream home, long address, long bytes) {
    this.pool = pool;
    this.home = home;
    this.address = address;
    this.bytes = bytes;
  }

  /**
   * Comes before each call that uses the block, under the lock of that call's stream. Allocates
   * nothing when a call is repeated.
   *
   * @param graph the one that is being captured from the stream, or null
   */
  void admit(DeviceStream user, CapturedGraph graph) {}

  /** Comes before a caller learns the address, and can use the block unseen. */
  void expose() {}

  /** Follows the closing of its tensor. Returns false if only the driver can tell its last use. */
  boolean retire() {
    return true;
  }

  /** Whether a graph that uses it may still run. */
  boolean isHeld() {
    return false;
  }

  /** Gives it back to the driver, after the work that uses it. */
  void free() {
    try {
      awaitPendingWork();
    } finally {
      pool.allocator().free(address);
    }
  }

  /** Whether a new tensor may have it. Does not wait. */
  final synchronized boolean isIdle() {
    if (pending.isEmpty()) {
      return true;
    }
    for (DeviceStream stream : pendingStreams()) {
      if (!pending.get(stream).isDone()) {
        return false;
      }
      pending.remove(stream).close();
    }
    return true;
  }

  final synchronized boolean hasPendingWork() {
    return !pending.isEmpty();
  }

  /** Notes that the work which a stream has queued so far may use the block. */
  final synchronized void addPendingWork(DeviceStream stream) {
    Event earlier = pending.put(stream, stream.record());
    if (earlier != null) {
      earlier.close();
    }
  }

  /** Makes this thread wait for the work noted so far. */
  final synchronized void awaitPendingWork() {
    for (DeviceStream stream : pendingStreams()) {
      try (Event event = pending.remove(stream)) {
        event.synchronize();
      }
    }
  }

  /** Makes a stream, whose lock the caller holds, wait for it. */
  final synchronized void orderPendingWorkBefore(DeviceStream user) {
    isIdle(); // Drops what is done, so that passing streams do not pile up.
    pending.forEach(
        (stream, event) -> {
          if (!stream.equals(user)) {
            event.orderBefore(user);
          }
        });
  }

  private List<DeviceStream> pendingStreams() {
    return pending.isEmpty() ? List.of() : new ArrayList<>(pending.keySet());
  }
}
