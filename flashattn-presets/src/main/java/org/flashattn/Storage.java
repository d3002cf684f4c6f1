package org.flashattn;

/**
 * A tensor's memory, and the count of native calls that are using it.
 *
 * <p>A call, on any stream, pins the memory while it runs. Closing refuses new pins and waits for
 * the others. This cannot deadlock: pinning never waits, and a thread takes its one stream's lock
 * before it pins.
 */
final class Storage {
  private final DeviceStream stream;
  private final Region region;
  private final Block block;
  private final Pins pins = new Pins();

  Storage(DeviceStream stream, Region region, Block block) {
    this.block = block;
    this.stream = stream;
    this.region = region;
  }

  DeviceStream stream() {
    return stream;
  }

  Region region() {
    return region;
  }

  /** Null if the memory is borrowed, or empty. */
  Block block() {
    return block;
  }

  /** Throws if the memory is gone. The message calls it by the given name. */
  void requireOpen(String name) {
    if (pins.isRetired()) {
      throw closed(name);
    }
    region.loan().requireOpen(name);
  }

  void pin(String name) {
    if (!pins.tryPin()) {
      throw closed(name);
    }
    try {
      region.loan().hold(name);
    } catch (RuntimeException | Error e) {
      pins.unpin();
      throw e;
    }
  }

  void unpin() {
    try {
      region.loan().release();
    } finally {
      pins.unpin();
    }
  }

  /** Refuses new pins and waits for the present ones. The caller holds the stream's lock. */
  void retire() {
    pins.retire();
  }

  /** Undoes {@link #retire}, when the memory could not be freed. */
  void reinstate() {
    pins.reinstate();
  }

  void close() {
    stream.release(this, /* evenIfCaptured= */ false);
  }

  private static AlreadyClosedException closed(String name) {
    return new AlreadyClosedException(name + " is closed");
  }
}
