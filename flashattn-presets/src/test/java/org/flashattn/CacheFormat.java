package org.flashattn;

import java.util.List;
import org.flashattn.testkit.Mla656;

/** How keys or values are quantised: the stored type, and what has a scale and a zero point. */
record CacheFormat(DataType type, Per scales, Per zeros) {
  static final List<DataType> TYPES =
      List.of(DataType.INT8, DataType.UINT8, DataType.UINT4X2, DataType.E4M3, DataType.E5M2);

  /** What shares a number. */
  enum Per {
    NONE,
    TENSOR,
    HEAD,
    CHANNEL,
    TOKEN;

    static final List<Per> PRESENT = List.of(TENSOR, HEAD, CHANNEL, TOKEN);

    /** The shape of the numbers for a cache of the given shape, counted in channels. */
    long[] shape(long[] cache) {
      return switch (this) {
        case NONE, TENSOR -> new long[] {1, 1, 1, 1};
        case HEAD -> new long[] {1, 1, cache[2], 1};
        case CHANNEL -> new long[] {1, 1, cache[2], cache[3]};
        case TOKEN -> new long[] {cache[0], cache[1], cache[2], 1};
      };
    }

    /** Which of the numbers belongs to an element of the packed cache. */
    int index(long[] cache, int element) {
      int channels = (int) cache[3];
      return switch (this) {
        case NONE, TENSOR -> 0;
        case HEAD -> element / channels % (int) cache[2];
        case CHANNEL -> element % (channels * (int) cache[2]);
        case TOKEN -> element / channels;
      };
    }
  }

  /** Unsigned types get zero points like their scales, but per channel for scales per token. */
  static CacheFormat of(DataType type, Per scales) {
    Per zeros = scales == Per.TOKEN ? Per.CHANNEL : scales;
    return new CacheFormat(type, scales, isUnsigned(type) ? zeros : Per.NONE);
  }

  static boolean isQuantised(DataType type) {
    return TYPES.contains(type) || type == DataType.MLA656;
  }

  static boolean isUnsigned(DataType type) {
    return type == DataType.UINT8 || type == DataType.UINT4X2;
  }

  static boolean holdsIntegers(DataType type) {
    return type == DataType.INT8 || isUnsigned(type);
  }

  /** The elements of a stored type that hold a row. */
  static long elements(DataType type, long channels) {
    return type == DataType.MLA656 ? Mla656.BYTES : channels / (type == DataType.UINT4X2 ? 2 : 1);
  }

  @Override
  public String toString() {
    return type + " scaled per " + scales + (zeros == Per.NONE ? "" : " with zeros per " + zeros);
  }
}
