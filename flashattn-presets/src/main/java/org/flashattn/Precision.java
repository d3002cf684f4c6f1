package org.flashattn;

import org.flashattn.peer.FlashAttn;

/**
 * How much accuracy attention may trade for speed. {@link #FP16}, {@link #INT8} and {@link #FP8}
 * need a 16-bit q.
 *
 * @see Attention#precision
 */
public enum Precision {
  /** Multiplies the inputs as they are, and sums in fp32. The default. */
  EXACT(0),
  /** Sums products in fp16. */
  FP16(FlashAttn.FLASHATTN_PRECISION_FP16),
  /** Quantises q and k to {@link DataType#INT8}, and v to {@link DataType#E4M3}. */
  INT8(FlashAttn.FLASHATTN_PRECISION_INT8),
  /** Quantises q, k and v to {@link DataType#E4M3}. */
  FP8(FlashAttn.FLASHATTN_PRECISION_FP8),
  /** Rounds fp32 inputs, and the output, to {@link DataType#BF16}. */
  BF16(FlashAttn.FLASHATTN_PRECISION_BF16);

  private final int code;

  Precision(int code) {
    this.code = code;
  }

  int code() {
    return code;
  }
}
