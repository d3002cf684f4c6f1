package org.flashattn.testkit;

/**
 * The formats in which numbers are stored. Each has the name of the library's type for it. A code
 * is a number's bits, and the formats of at most 8 bits are the quantised ones.
 */
public enum NumberFormat {
  /** IEEE 754's binary32. */
  FP32(32, 23, Float.MAX_VALUE),
  /** The upper half of fp32. */
  BF16(16, 7, 0x1.FEp127f),
  /** IEEE 754's binary16. */
  FP16(16, 10, 65504),
  /** OCP's fp8 with three bits of fraction. It has no infinities. */
  E4M3(8, 3, 448),
  /** OCP's fp8 with two bits of fraction. */
  E5M2(8, 2, 57344),
  /** Two's complement. */
  INT8(8, 0, 127),
  /** Unsigned. */
  UINT8(8, 0, 255),
  /** Unsigned, two to a byte, with the even channel in the low bits. */
  UINT4X2(4, 0, 15);

  private final int bits;

  /** 0 for the integers. */
  private final int fractionBits;

  private final float highest;

  NumberFormat(int bits, int fractionBits, float highest) {
    this.bits = bits;
    this.fractionBits = fractionBits;
    this.highest = highest;
  }

  /** Returns the size of one number. */
  public int bits() {
    return bits;
  }

  /** Returns the greatest finite value. */
  public float highest() {
    return highest;
  }

  /** Returns the least finite value. */
  public float lowest() {
    return switch (this) {
      case INT8 -> -128;
      case UINT8, UINT4X2 -> 0;
      default -> -highest;
    };
  }

  /**
   * Returns the nearest value, with ties going to the even one. NaN stays NaN. The quantised
   * formats saturate, and the others overflow to infinity.
   */
  public float round(float x) {
    float bounded = bits <= Byte.SIZE ? Math.max(lowest(), Math.min(highest, x)) : x;
    if (isInteger()) {
      return (float) Math.rint(bounded);
    }
    int lastPlace = exponentOf(bounded) - fractionBits;
    double rounded = Math.rint(bounded * twoToThe(-lastPlace)) * twoToThe(lastPlace);
    return Math.abs(rounded) > highest ? x * Float.POSITIVE_INFINITY : (float) rounded;
  }

  /** Returns the code of the nearest value. The integers have none for NaN, and give that of 0. */
  public int encode(float x) {
    float value = round(x);
    if (isInteger()) {
      return (int) value & ((1 << bits) - 1);
    }
    if (Float.isNaN(value)) {
      return signBit() - 1;
    }
    int sign = Math.copySign(1, value) < 0 ? signBit() : 0;
    if (Float.isInfinite(value)) {
      return sign | infinityCode();
    }
    // A normal number's significand has a leading 1, which here carries into the exponent's field.
    int exponent = exponentOf(value);
    int significand = (int) (Math.abs(value) * twoToThe(fractionBits - exponent));
    return sign | (((exponent - leastExponent()) << fractionBits) + significand);
  }

  /** Returns the value of the code in the low bits of an int. */
  public float decode(int code) {
    boolean hasSignBit = (code & signBit()) != 0;
    int rest = code & (signBit() - 1);
    if (isInteger()) {
      return (float) (rest + (!hasSignBit ? 0 : this == INT8 ? -signBit() : signBit()));
    }
    int field = rest >> fractionBits;
    int significand = (rest & ((1 << fractionBits) - 1)) + (field > 0 ? 1 << fractionBits : 0);
    double size = significand * twoToThe(Math.max(field - 1, 0) + leastExponent() - fractionBits);
    if (size > highest) {
      size = rest == infinityCode() ? Double.POSITIVE_INFINITY : Double.NaN;
    }
    return (float) (hasSignBit ? -size : size);
  }

  /** Returns the value of each code in packed, little-endian bytes. */
  public float[] decode(byte[] bytes) {
    float[] values = new float[(int) ((long) bytes.length * Byte.SIZE / bits)];
    for (int i = 0; i < values.length; i++) {
      long firstBit = (long) i * bits;
      int code = 0;
      for (int bit = 0; bit < bits; bit += Byte.SIZE) {
        code |= Byte.toUnsignedInt(bytes[(int) ((firstBit + bit) / Byte.SIZE)]) << bit;
      }
      values[i] = decode(code >>> (firstBit % Byte.SIZE));
    }
    return values;
  }

  /** Returns the codes of the nearest values, as packed, little-endian bytes. */
  public byte[] encode(float[] values) {
    byte[] bytes = new byte[(int) (((long) values.length * bits + Byte.SIZE - 1) / Byte.SIZE)];
    for (int i = 0; i < values.length; i++) {
      long firstBit = (long) i * bits;
      int code = encode(values[i]) << (firstBit % Byte.SIZE);
      for (int bit = 0; bit < bits; bit += Byte.SIZE) {
        bytes[(int) ((firstBit + bit) / Byte.SIZE)] |= (byte) (code >>> bit);
      }
    }
    return bytes;
  }

  private boolean isInteger() {
    return fractionBits == 0;
  }

  private int signBit() {
    return 1 << (bits - 1);
  }

  /** An exponent's field of all ones, and no fraction. In e4m3 that is an ordinary number. */
  private int infinityCode() {
    return signBit() - (1 << fractionBits);
  }

  /** That of the least normal number, which the subnormal numbers share. */
  private int leastExponent() {
    int exponentBits = bits - 1 - fractionBits;
    return 2 - (1 << (exponentBits - 1));
  }

  private int exponentOf(float x) {
    return Math.max(Math.getExponent(x), leastExponent());
  }

  private static double twoToThe(int exponent) {
    return Double.longBitsToDouble((exponent + 1023L) << 52);
  }
}
