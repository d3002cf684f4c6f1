package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.ShortBuffer;
import org.bytedeco.javacpp.Pointer;

/** A range of a device's memory, and its lender if it is borrowed. */
record Region(Device device, long address, long bytes, Loan loan) {

  /** What lies between a direct buffer's position and its limit. */
  static Region of(Buffer buffer, DataType type) {
    if (!requireNonNull(buffer, "buffer is null").isDirect()) {
      throw new IllegalArgumentException(
          "buffer is on the heap; expected a direct one, from ByteBuffer.allocateDirect");
    }
    requireLittleEndian(order(buffer, type));
    long unit = buffer instanceof ByteBuffer ? 1 : type.bytes(1);
    Buffer slice = buffer.slice();
    long address = new Pointer(slice).address();
    return new Region(Device.cpu(), address, slice.remaining() * unit, BufferLoan.of(slice));
  }

  /** All of a {@code MemorySegment}. */
  static Region ofSegment(Object segment) {
    if (!Foreign.isNative(requireNonNull(segment, "segment is null"))) {
      throw new IllegalArgumentException(
          "segment is on the heap; expected a native one, from an Arena");
    }
    long address = Foreign.address(segment);
    return new Region(Device.cpu(), address, Foreign.byteSize(segment), SegmentLoan.of(segment));
  }

  /**
   * What lies between a pointer's position and its limit. Pointers from cudaMalloc have no limit,
   * so on a GPU, whose driver knows the allocation's size, {@code wanted} bytes stand in for it.
   */
  static Region of(Pointer pointer, Device device, long wanted) {
    long position = requireNonNull(pointer, "pointer is null").position();
    long limit = pointer.limit();
    if (pointer.isNull() && wanted > 0) {
      throw new IllegalArgumentException("pointer has address 0; expected allocated memory");
    }
    if (limit == 0 && wanted > 0 && device.isCpu()) {
      throw new IllegalArgumentException(
          "pointer has no limit; expected one that says where its memory ends");
    }
    long unit = Math.max(pointer.sizeof(), 1);
    long end = pointer.capacity() > 0 ? pointer.capacity() : Long.MAX_VALUE / unit;
    if (position < 0 || position > (limit == 0 ? end : limit) || limit > end) {
      throw new IllegalArgumentException(
          "pointer has position %s and limit %s; expected 0 <= position <= limit <= %s"
              .formatted(position, limit, end));
    }
    long bytes = limit == 0 ? wanted : (limit - position) * unit;
    return pointer.isNull()
        ? new Region(device, 0, 0, Loan.NONE)
        : new Region(device, pointer.address() + position * unit, bytes, new PointerLoan(pointer));
  }

  static void requireLittleEndian(ByteOrder order) {
    if (!order.equals(ByteOrder.LITTLE_ENDIAN)) {
      throw new IllegalArgumentException(
          "buffer is big-endian; expected one with order(ByteOrder.LITTLE_ENDIAN)");
    }
  }

  /** The byte order of a buffer that can hold the type. */
  private static ByteOrder order(Buffer buffer, DataType type) {
    if (buffer instanceof ByteBuffer bytes) {
      return bytes.order();
    } else if (buffer instanceof FloatBuffer floats && type == DataType.FP32) {
      return floats.order();
    } else if (buffer instanceof IntBuffer ints && type == DataType.INT32) {
      return ints.order();
    } else if (buffer instanceof ShortBuffer shorts && type.bits() == Short.SIZE) {
      return shorts.order();
    }
    throw new IllegalArgumentException(
        "buffer is a %s; expected a ByteBuffer, or one whose elements are %s"
            .formatted(buffer.getClass().getSimpleName(), type));
  }
}
