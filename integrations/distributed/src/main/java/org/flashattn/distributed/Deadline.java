package org.flashattn.distributed;

import java.time.Duration;

/** The end of a time limit that starts when this is made. */
final class Deadline {
  private final Duration limit;
  private final long end;

  Deadline(Duration limit) {
    this.limit = limit;
    end = System.nanoTime() + limit.toNanos();
  }

  long nanosLeft() {
    return end - System.nanoTime();
  }

  boolean hasPassed() {
    return nanosLeft() <= 0;
  }

  /** Says that someone has missed it. */
  String missedBy(String who) {
    return "%s did not answer within %s ms".formatted(who, limit.toMillis());
  }
}
