package org.flashattn;

import java.util.Arrays;
import java.util.EnumMap;
import java.util.Map;
import java.util.Objects;
import org.flashattn.testkit.NumberFormat;

/** The test kit's number formats by the library's types, their tolerances, and some sequences. */
final class Numbers {
  private static final Map<DataType, NumberFormat> FORMATS = new EnumMap<>(DataType.class);

  static {
    for (NumberFormat format : NumberFormat.values()) {
      FORMATS.put(DataType.valueOf(format.name()), format);
    }
  }

  private Numbers() {}

  static NumberFormat format(DataType type) {
    return Objects.requireNonNull(FORMATS.get(type), () -> type + " has no number format");
  }

  /** The nearest value of a type. The tests give INT32 and BOOL only numbers that they hold. */
  static float round(float x, DataType type) {
    return type == DataType.INT32 || type == DataType.BOOL ? x : format(type).round(x);
  }

  /** Every code of a quantised type, in 256 bytes. Zero stands in for those that are not finite. */
  static byte[] finiteCodes(DataType type) {
    byte[] codes = new byte[256];
    for (int i = 0; i < codes.length; i++) {
      codes[i] = Float.isFinite(format(type).decode(i)) ? (byte) i : 0;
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
}
