package org.flashattn.testkit;

import java.util.Arrays;

/** Vectors of fp64. */
public final class Vectors {
  private Vectors() {}

  /** Returns the same numbers in fp64. */
  public static double[] widen(float[] numbers) {
    double[] wide = new double[numbers.length];
    Arrays.setAll(wide, i -> numbers[i]);
    return wide;
  }

  /** Returns the dot product of two vectors of one length. */
  public static double dot(double[] a, double[] b) {
    if (a.length != b.length) {
      throw new IllegalArgumentException(
          "the vectors have " + a.length + " and " + b.length + " channels; expected the same");
    }
    double sum = 0;
    for (int c = 0; c < a.length; c++) {
      sum += a[c] * b[c];
    }
    return sum;
  }
}
