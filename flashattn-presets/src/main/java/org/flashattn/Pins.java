package org.flashattn;

import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;

/** Counts the native calls that are using some memory, so that freeing it can wait for them. */
final class Pins {
  private static final int RETIRED = Integer.MIN_VALUE;

  private final AtomicInteger count = new AtomicInteger();
  // Made only if retiring has to wait.
  private volatile Semaphore unpinned;

  boolean isRetired() {
    return count.get() < 0;
  }

  /** Never waits. Returns false, and adds no pin, if the memory is retired. */
  boolean tryPin() {
    for (int seen = count.get(); seen >= 0; seen = count.get()) {
      if (count.compareAndSet(seen, seen + 1)) {
        return true;
      }
    }
    return false;
  }

  void unpin() {
    if (count.decrementAndGet() == RETIRED) {
      unpinned.release();
    }
  }

  /** Refuses new pins and waits for the present ones. For one thread at a time. */
  void retire() {
    if (count.compareAndSet(0, RETIRED)) {
      return;
    }
    unpinned = new Semaphore(0);
    if (count.getAndAdd(RETIRED) != 0) {
      unpinned.acquireUninterruptibly();
    }
  }

  /** Undoes {@link #retire}. */
  void reinstate() {
    count.set(0);
  }
}
