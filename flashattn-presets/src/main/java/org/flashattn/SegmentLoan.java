package org.flashattn;

import java.nio.Buffer;
import java.util.Map;
import java.util.WeakHashMap;

/**
 * Memory of a {@code MemorySegment}. A confined arena cannot close during a call, since only its
 * thread may make one. The close of a shared arena waits for the calls that use it.
 */
final class SegmentLoan implements Loan {
  private static final Thread STRANGER = new Thread(null, null, "never started", 0, false);
  // By scope. An arena keeps each action until it closes, so it gets only one.
  private static final Map<Object, Pins> ARENAS = new WeakHashMap<>();

  private final Object segment;
  private final Object scope;
  private final boolean readOnly;
  // Null unless another thread can close the arena.
  private final Pins pins;

  private SegmentLoan(Object segment, boolean hasArena) {
    this.segment = segment;
    scope = Foreign.scope(segment);
    readOnly = Foreign.isReadOnly(segment);
    pins = hasArena && Foreign.isAccessibleBy(segment, STRANGER) ? pinsOf(scope) : null;
  }

  static SegmentLoan of(Object segment) {
    return new SegmentLoan(segment, /* hasArena= */ true);
  }

  static SegmentLoan ofBuffer(Buffer buffer) {
    Object segment = Foreign.ofBuffer(buffer);
    // A buffer that no arena owns gets a new scope each time.
    return new SegmentLoan(
        segment, Foreign.scope(segment) == Foreign.scope(Foreign.ofBuffer(buffer)));
  }

  @Override
  public void requireOpen(String name) {
    if (!Foreign.isAlive(scope)) {
      throw closed(name);
    }
  }

  @Override
  public void hold(String name) {
    requireOpen(name);
    if (!Foreign.isAccessibleBy(segment, Thread.currentThread())) {
      throw new IllegalStateException(
          name + " borrows memory of another thread's confined arena; expected a shared arena");
    }
    if (pins != null && !pins.tryPin()) {
      throw closed(name);
    }
  }

  @Override
  public void release() {
    if (pins != null) {
      pins.unpin();
    }
  }

  @Override
  public boolean isReadOnly() {
    return readOnly;
  }

  /** A shared arena runs its newest action first, so this one precedes the freeing. */
  private static synchronized Pins pinsOf(Object scope) {
    return ARENAS.computeIfAbsent(
        scope,
        unused -> {
          Pins pins = new Pins();
          try {
            Foreign.onClose(scope, pins::retire);
          } catch (IllegalStateException alreadyClosed) {
            pins.retire();
          }
          return pins;
        });
  }

  private static AlreadyClosedException closed(String name) {
    return new AlreadyClosedException(name + " borrows memory of an arena that is closed");
  }
}
