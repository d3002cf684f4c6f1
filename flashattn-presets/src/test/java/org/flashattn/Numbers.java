package org.flashattn;

import java.util.Arrays;

/** The number formats, worked out apart from the library's own conversions. */
final class Numbers {
  private Numbers() {}

  /** The nearest value of a type, ties going to the even one. The quantised types saturate. */
  static float round(float x, DataType type) {
    return switch (type) {
      case FP32, INT32, BOOL -> x;
      case BF16 -> roundToBits(x, 7, -126);
      case FP16 -> Math.abs(x) >= 65520 ? x * Float.POSITIVE_INFINITY : roundToBits(x, 10, -14);
      case E4M3 -> roundToBits(saturate(x, type), 3, -6);
      case E5M2 -> roundToBits(saturate(x, type), 2, -14);
      case INT8, UINT8, UINT4X2 -> (float) Math.rint(saturate(x, type));
      case MLA656 -> throw new IllegalArgumentException(type + " has channels of two types");
    };
  }

  /** The greatest finite value of a quantised type. */
  static float highest(DataType type) {
    return switch (type) {
      case INT8 -> 127;
      case UINT8 -> 255;
      case UINT4X2 -> 15;
      case E4M3 -> 448;
      case E5M2 -> 57344;
      default -> throw new IllegalArgumentException(type + " is not quantised");
    };
  }

  /** The least finite value of a quantised type. */
  static float lowest(DataType type) {
    return switch (type) {
      case INT8 -> -128;
      case UINT8, UINT4X2 -> 0;
      default -> -highest(type);
    };
  }

  static int channelsPerElement(DataType type) {
    return type == DataType.UINT4X2 ? 2 : 1;
  }

  /** The code of a value that a quantised type holds. NaN has one only in fp8. */
  static int encode(float x, DataType type) {
    if (type != DataType.E4M3 && type != DataType.E5M2) {
      return (int) x & 255;
    }
    int bits = type == DataType.E4M3 ? 3 : 2;
    int least = type == DataType.E4M3 ? -6 : -14;
    int exponent = Math.max(Math.getExponent(x), least);
    int steps = (int) (Math.abs(x) * twoToThe(bits - exponent));
    return Float.isNaN(x) ? 127 : (x < 0 ? 128 : 0) + ((exponent - least) << bits) + steps;
  }

  /** The value of each channel in a quantised type's bytes. */
  static float[] decode(byte[] bytes, DataType type) {
    float[] values = new float[bytes.length * channelsPerElement(type)];
    for (int i = 0; i < values.length; i++) {
      values[i] =
          switch (type) {
            case INT8 -> bytes[i];
            case UINT8 -> (float) (bytes[i] & 255);
            case UINT4X2 -> (float) ((bytes[i / 2] >> (4 * (i % 2))) & 15);
            default -> decodeFp8(bytes[i], type);
          };
    }
    return values;
  }

  /** Every code of a quantised type, in 256 bytes. Zero stands in for those that are not finite. */
  static byte[] finiteCodes(DataType type) {
    byte[] codes = new byte[256];
    for (int i = 0; i < codes.length; i++) {
      codes[i] = Float.isNaN(decode(new byte[] {(byte) i}, type)[0]) ? 0 : (byte) i;
    }
    return codes;
  }

  /** The relative error of one rounding; for fp32, with room for long sums and a fast exp. */
  static double roundoff(DataType type) {
    return switch (type) {
      case FP16 -> 0x1p-11;
      case BF16 -> 0x1p-8;
      default -> 2e-5;
    };
  }

  /** An absolute error that is always forgiven. */
  static double negligible(DataType type) {
    return type == DataType.FP16 ? 0x1p-24 : 1e-30;
  }

  /** 0, 1, 2 and so on. */
  static float[] counting(int count) {
    float[] values = new float[count];
    for (int i = 0; i < count; i++) {
      values[i] = (float) i;
    }
    return values;
  }

  static int[] toInts(float[] values) {
    int[] numbers = new int[values.length];
    Arrays.setAll(numbers, i -> (int) values[i]);
    return numbers;
  }

  /** NaN also for the infinities. */
  private static float decodeFp8(byte code, DataType type) {
    int bits = type == DataType.E4M3 ? 3 : 2;
    int field = (code & 127) >> bits;
    int steps = (code & ((1 << bits) - 1)) + (field > 0 ? 1 << bits : 0);
    double size = steps * twoToThe(Math.max(field, 1) - (type == DataType.E4M3 ? 7 : 15) - bits);
    return size > highest(type) ? Float.NaN : (float) (code < 0 ? -size : size);
  }

  private static float saturate(float x, DataType type) {
    return Math.max(lowest(type), Math.min(highest(type), x));
  }

  private static float roundToBits(float x, int fractionBits, int leastExponent) {
    int stepExponent = Math.max(Math.getExponent(x), leastExponent) - fractionBits;
    return (float) (Math.rint(x * twoToThe(-stepExponent)) * twoToThe(stepExponent));
  }

  private static double twoToThe(int exponent) {
    return Double.longBitsToDouble((exponent + 1023L) << 52);
  }
}
