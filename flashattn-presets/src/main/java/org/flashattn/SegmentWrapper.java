package org.flashattn;

/**
 * The part of {@link DeviceStream} that depends on the JDK. For 22 and later the jar has another
 * version of this class, from {@code src/main/java22}, which adds {@code wrap(MemorySegment, ...)}.
 * Naming that type here would break both reflection and overload resolution on older JDKs.
 */
abstract class SegmentWrapper {
  abstract Tensor wrapSegment(Object segment, DataType type, long... shape);
}
