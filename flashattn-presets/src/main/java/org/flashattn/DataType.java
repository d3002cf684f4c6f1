package org.flashattn;

import static org.flashattn.peer.FlashAttn.FLASHATTN_MLA656_BYTES;

import org.flashattn.peer.FlashAttn;

/**
 * The type of a tensor's elements.
 *
 * <p>The 8-bit numbers are for caches and 8-bit attention, with a {@link Quantization}. {@link
 * Append} and {@link Quantizer} convert to them; a copy takes them only to their own type.
 */
public enum DataType {
  /** IEEE 754 single precision. */
  FP32(FlashAttn.FLASHATTN_TYPE_FLOAT, 32, 1),
  /** IEEE 754 half precision. */
  FP16(FlashAttn.FLASHATTN_TYPE_FLOAT, 16, 1),
  /** Bfloat16: the range of {@link #FP32}, with 8 significant bits. */
  BF16(FlashAttn.FLASHATTN_TYPE_BFLOAT, 16, 1),
  /** A signed integer, for offsets, lengths, pages and positions. */
  INT32(FlashAttn.FLASHATTN_TYPE_INT, 32, 1),
  /** An integer from -128 to 127. */
  INT8(FlashAttn.FLASHATTN_TYPE_INT, 8, 1),
  /** An integer from 0 to 255. */
  UINT8(FlashAttn.FLASHATTN_TYPE_UINT, 8, 1),
  /**
   * A byte that holds two channels, each from 0 to 15, the even one in the low bits. A cache's last
   * axis is therefore half its head size.
   */
  UINT4X2(FlashAttn.FLASHATTN_TYPE_UINT, 4, 2),
  /** OCP fp8 with 4 bits of exponent and 3 of mantissa, up to 448. */
  E4M3(FlashAttn.FLASHATTN_TYPE_E4M3, 8, 1),
  /** OCP fp8 with 5 bits of exponent and 2 of mantissa, up to 57,344. */
  E5M2(FlashAttn.FLASHATTN_TYPE_E5M2, 8, 1),
  /** A byte that is true unless it is 0, for {@linkplain AttentionInputs#mask masks}. */
  BOOL(FlashAttn.FLASHATTN_TYPE_BOOL, 8, 1),
  /**
   * A byte of a {@linkplain AttentionInputs#latent latent} cache whose last axis is 656. A token's
   * bytes stand for 576 channels: 512 in {@link #E4M3}, an {@link #FP32} scale for each 128 of
   * those, and the last 64 in {@link #BF16}. {@link Append} writes them, and {@link
   * Tensor#copyFrom(java.nio.ByteBuffer)} and {@link Tensor#copyTo} move them as they are.
   */
  MLA656(FlashAttn.FLASHATTN_TYPE_MLA656, 8, 1);

  private final int code;
  private final int channelBits;
  private final int channels;

  DataType(int code, int channelBits, int channels) {
    this.code = code;
    this.channelBits = channelBits;
    this.channels = channels;
  }

  /** {@return the size of one element in bits, which is 8 for the pair of {@link #UINT4X2}} */
  public int bits() {
    return channelBits * channels;
  }

  int code() {
    return code;
  }

  /** The C ABI's type_bits. */
  int channelBits() {
    return channelBits;
  }

  /** How many channels one element holds. */
  int channels() {
    return channels;
  }

  /** The last axis of a cache whose head size is one that this type can hold. */
  long elementsFor(long headSize) {
    return this == MLA656 ? FLASHATTN_MLA656_BYTES : headSize / channels;
  }

  /** Whether attention computes in this type. */
  boolean isFloating() {
    return this == FP32 || this == FP16 || this == BF16;
  }

  /** Whether 8-bit attention takes this type. */
  boolean isEightBitOperand() {
    return this == INT8 || this == E4M3 || this == E5M2;
  }

  boolean isQuantized() {
    return channelBits <= Byte.SIZE && this != BOOL;
  }

  boolean isUnsigned() {
    return code == FlashAttn.FLASHATTN_TYPE_UINT;
  }

  /** The bytes that so many elements fill. A {@link Layout}'s counts never overflow here. */
  long bytes(long elements) {
    return elements * bits() / Byte.SIZE;
  }
}
