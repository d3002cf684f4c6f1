package org.flashattn.samples.check;

/** How far some rows lie from their exact values, all together. */
public final class Deviation {
  private double squaredError;
  private double squaredSize = Double.MIN_NORMAL;

  /** Takes in one more row, and returns this. */
  public Deviation add(double[] actual, double[] expected) {
    for (int c = 0; c < expected.length; c++) {
      squaredError += (actual[c] - expected[c]) * (actual[c] - expected[c]);
      squaredSize += expected[c] * expected[c];
    }
    return this;
  }

  /** Returns the norm of the difference over that of the exact values. */
  public double relative() {
    return relative(0);
  }

  /** As the other, counting the square of the values' norm as no less than given. */
  double relative(double leastSquaredSize) {
    return Math.sqrt(squaredError / Math.max(squaredSize, leastSquaredSize));
  }
}
