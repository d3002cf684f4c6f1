package org.flashattn;

import java.lang.foreign.MemorySegment;

/** The part of {@link DeviceStream} that only JDK 22 and later have. */
abstract class SegmentWrapper {
  /**
   * Borrows a segment's memory, without a copy. The tensor is on the CPU whatever this stream's
   * device. Once the segment's arena is closed it throws {@link AlreadyClosedException}, and a close
   * during a call waits for that.
   *
   * @param segment a native or mapped one. A read-only one can only be an input, and that of a
   *     confined arena serves only the arena's thread
   * @param type the type of the elements
   * @param shape the sizes, which may leave part of the memory unused
   * @return a packed, row-major tensor
   */
  public final Tensor wrap(MemorySegment segment, DataType type, long... shape) {
    return wrapSegment(segment, type, shape);
  }

  /**
   * {@return the same as {@link #wrap(MemorySegment, DataType, long...)}} It is for languages that do not widen an int, such as Kotlin.
   *
   * @param segment as there
   * @param type as there
   * @param shape as there
   */
  public final Tensor wrap(MemorySegment segment, DataType type, int... shape) {
    return wrap(segment, type, Layout.widen(shape));
  }

  abstract Tensor wrapSegment(Object segment, DataType type, long... shape);
}
