package org.flashattn.testkit;

import java.util.function.IntToDoubleFunction;

/** A sum of multiples of vectors, which also keeps what bounds its rounding errors. */
public final class VectorSum {
  private final double[] value;
  private final double[] magnitude;

  /** Starts from 0. */
  public VectorSum(int channels) {
    value = new double[channels];
    magnitude = new double[channels];
  }

  /** Sums some rows, each times its weight. Those with a weight of 0 are not read. */
  static VectorSum of(Rows rows, KeyRange range, IntToDoubleFunction weightOf) {
    VectorSum sum = new VectorSum(rows.channels());
    double[] row = new double[rows.channels()];
    for (int key = range.first(); key < range.end(); key++) {
      double weight = weightOf.applyAsDouble(key);
      if (weight != 0) {
        sum.add(weight, Math.abs(weight), rows.read(key, row));
      }
    }
    return sum;
  }

  /** Returns the sum. The array is this object's own. */
  public double[] value() {
    return value;
  }

  /**
   * Returns the same sum over the terms' absolute values. A kernel's rounding errors scale with
   * this, also where the terms cancel. The array is this object's own.
   */
  public double[] magnitude() {
    return magnitude;
  }

  /** A factor that is a sum itself has a magnitude above its absolute value. */
  void add(double factor, double factorMagnitude, double... vector) {
    for (int c = 0; c < value.length; c++) {
      value[c] += factor * vector[c];
      magnitude[c] += factorMagnitude * Math.abs(vector[c]);
    }
  }
}
