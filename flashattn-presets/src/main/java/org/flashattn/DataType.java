package org.flashattn;

import org.flashattn.peer.FlashAttn;

/** The type of a tensor's elements. */
public enum DataType {
  /** IEEE 754 single precision. */
  FP32(FlashAttn.FLASHATTN_TYPE_FLOAT, 32),
  /** IEEE 754 half precision. */
  FP16(FlashAttn.FLASHATTN_TYPE_FLOAT, 16),
  /** Bfloat16: the range of {@link #FP32}, with 8 significant bits. */
  BF16(FlashAttn.FLASHATTN_TYPE_BFLOAT, 16),
  /** A signed integer, for offsets and lengths. */
  INT32(FlashAttn.FLASHATTN_TYPE_INT, 32);

  private final int code;
  private final int bits;

  DataType(int code, int bits) {
    this.code = code;
    this.bits = bits;
  }

  /** {@return the size of one element in bits} */
  public int bits() {
    return bits;
  }

  int code() {
    return code;
  }

  /** The bytes that so many elements fill. A {@link Layout}'s counts never overflow here. */
  long bytes(long elements) {
    return elements * bits / Byte.SIZE;
  }
}
