package org.flashattn;

/** The floating-point formats, worked out apart from the library's own conversions. */
final class Numbers {
  private Numbers() {}

  /** The nearest value of a type, ties going to the even one. */
  static float round(float x, DataType type) {
    if (type == DataType.FP32 || !Float.isFinite(x)) {
      return x;
    }
    boolean half = type == DataType.FP16;
    int stepExponent = Math.max(Math.getExponent(x), half ? -14 : -126) - (half ? 10 : 7);
    double rounded = Math.rint(x * twoToThe(-stepExponent)) * twoToThe(stepExponent);
    return half && Math.abs(rounded) > 65504 ? x * Float.POSITIVE_INFINITY : (float) rounded;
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

  private static double twoToThe(int exponent) {
    return Double.longBitsToDouble((exponent + 1023L) << 52);
  }
}
