package org.flashattn;

/** A graph that was captured from a stream, by the number that the C ABI gives it. */
record CapturedGraph(DeviceStream stream, long number) {
  /** Whether it may still run. It needs its stream's workspace, and so ends with that stream. */
  boolean exists() {
    return !stream.isClosed() && stream.pool().allocator().graphExists(number);
  }
}
