package org.flashattn;

import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import org.bytedeco.javacpp.Pointer;

/**
 * A block of memory, and the count of native calls that are using it.
 *
 * <p>A call, on any stream, pins the block while it runs. Closing refuses new pins and waits for
 * the others. This cannot deadlock: pinning never waits, and a thread takes its one stream's lock
 * before it pins.
 */
final class Storage {
  private static final int RETIRED = Integer.MIN_VALUE;

  private final DeviceStream stream;
  private final Region region;
  private final AtomicInteger pins = new AtomicInteger();
  private final Semaphore unpinned = new Semaphore(0);

  Storage(DeviceStream stream, Region region) {
    this.stream = stream;
    this.region = region;
  }

  DeviceStream stream() {
    return stream;
  }

  Region region() {
    return region;
  }

  /** Throws if the memory is gone. The message calls it by the given name. */
  void requireOpen(String name) {
    if (pins.get() < 0) {
      throw new IllegalStateException(name + " is closed");
    }
    if (region.lender() instanceof Pointer pointer && pointer.isNull()) {
      throw new IllegalStateException(name + " borrows a Pointer that has been deallocated");
    }
  }

  void pin(String name) {
    int count;
    do {
      count = pins.get();
      requireOpen(name);
    } while (count < 0 || !pins.compareAndSet(count, count + 1));
  }

  void unpin() {
    if (pins.decrementAndGet() == RETIRED) {
      unpinned.release();
    }
  }

  /** Refuses new pins and waits for the present ones. The caller holds the stream's lock. */
  void retire() {
    if (pins.getAndAdd(RETIRED) != 0) {
      unpinned.acquireUninterruptibly();
    }
  }

  /** Undoes {@link #retire}, when the memory could not be freed. */
  void reinstate() {
    pins.set(0);
  }

  void close() {
    stream.release(this);
  }
}
