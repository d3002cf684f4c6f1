package org.flashattn;

import java.util.EnumSet;
import java.util.List;

/** A way to lay out a [batch, tokens, heads, channels] tensor in memory. */
enum Arrangement {
  PACKED,
  HEADS_FIRST,
  /** Rows with gaps between them, each aligned to 16 bytes. */
  ALIGNED_GAPS,
  /** Four elements after each row, so that 64 channels have a stride of 68. */
  GAPS_OF_4,
  EVERY_OTHER_CHANNEL,
  SHIFTED_ONE_ELEMENT,
  SHIFTED_8_BYTES,
  /** One sequence's one head stands for all. For inputs only. */
  BROADCAST,
  /** All strides are 0. For the result's gradient only. */
  ONE_ELEMENT;

  /** Those in which no two elements share memory. */
  static final List<Arrangement> WRITABLE = List.copyOf(EnumSet.range(PACKED, SHIFTED_8_BYTES));

  /** Those of the writable ones that tuned GPU kernels take. */
  static final List<Arrangement> ALIGNED = List.of(PACKED, HEADS_FIRST, ALIGNED_GAPS);

  long[] strides(long[] shape, DataType type) {
    int bytes = type.bits() / Byte.SIZE;
    long tokens = Math.max(shape[1], 1);
    long heads = shape[2];
    long row =
        switch (this) {
          case ALIGNED_GAPS -> (shape[3] * bytes + 31) / 16 * 16 / bytes;
          case GAPS_OF_4 -> shape[3] + 4;
          case EVERY_OTHER_CHANNEL -> 2 * shape[3];
          default -> shape[3];
        };
    return switch (this) {
      case HEADS_FIRST -> new long[] {heads * tokens * row, row, tokens * row, 1};
      case BROADCAST -> new long[] {0, row, 0, 1};
      case ONE_ELEMENT -> new long[4];
      default ->
          new long[] {tokens * heads * row, heads * row, row, this == EVERY_OTHER_CHANNEL ? 2 : 1};
    };
  }

  /** How many elements past an aligned address the tensor starts. */
  int shift(DataType type) {
    return switch (this) {
      case SHIFTED_ONE_ELEMENT -> 1;
      case SHIFTED_8_BYTES -> 64 / type.bits();
      default -> 0;
    };
  }
}
