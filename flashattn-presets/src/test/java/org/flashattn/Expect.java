package org.flashattn;

import static org.assertj.core.api.Assertions.assertThatExceptionOfType;

import org.assertj.core.api.ThrowableAssert.ThrowingCallable;

/** Asserts that a call throws, with a message that has all of the given parts. */
final class Expect {
  private Expect() {}

  static void badArgument(ThrowingCallable call, String... parts) {
    thrown(IllegalArgumentException.class, call, parts);
  }

  static void badState(ThrowingCallable call, String... parts) {
    thrown(IllegalStateException.class, call, parts);
  }

  static void closed(ThrowingCallable call, String... parts) {
    thrown(AlreadyClosedException.class, call, parts);
  }

  /** The CPU reports bad data from the call, and a GPU from the next wait. Both do so once. */
  static void badData(DeviceStream stream, Runnable call, String... parts) {
    if (stream.device().isCpu()) {
      thrown(BadDataException.class, call::run, parts);
    } else {
      call.run();
      thrown(BadDataException.class, stream::synchronize, parts);
    }
    stream.synchronize();
  }

  static void nullArgument(ThrowingCallable call, String name) {
    thrown(NullPointerException.class, call, name + " is null");
  }

  static void thrown(Class<? extends Throwable> type, ThrowingCallable call, String... parts) {
    assertThatExceptionOfType(type)
        .as("a refusal with: %s", String.join(" ... ", parts))
        .isThrownBy(call)
        .withMessageContainingAll(parts);
  }
}
