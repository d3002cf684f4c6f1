package org.flashattn.samples.layer;

import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.Text;

/** How far a row of a result may lie from its fp64 value. */
final class Tolerance {
  private Tolerance() {}

  /**
   * Returns a row's relative error.
   *
   * @param name says which row it is
   * @param usualSize the root mean square that its channels count as having, at the least
   * @throws IllegalStateException if that is more than rounding explains
   */
  static double check(String name, Tensor row, double[] expected, double usualSize) {
    return check(name, row, expected, usualSize, Precision.EXACT);
  }

  /** As the other, for a row that may have been computed with less precision. */
  static double check(
      String name, Tensor row, double[] expected, double usualSize, Precision precision) {
    double limit = limit(row, precision);
    float[] actual = row.toFloatArray();
    double squares = 0;
    double norm = Double.MIN_NORMAL;
    for (int d = 0; d < expected.length; d++) {
      squares += (actual[d] - expected[d]) * (actual[d] - expected[d]);
      norm += expected[d] * expected[d];
    }
    double error = Math.sqrt(squares / Math.max(norm, expected.length * usualSize * usualSize));
    if (Double.isNaN(error) || error > limit) {
      throw new IllegalStateException(
          Text.format("wrong result: %s has relative error %.1e, over %.1e", name, error, limit));
    }
    return error;
  }

  /** On random normal inputs, a typical row of an inexact precision has under half of this. */
  private static double limit(Tensor row, Precision precision) {
    return switch (precision) {
      case EXACT -> limit(row);
      case FP16 -> Math.max(limit(row), 0.01);
      case INT8 -> 0.09;
      case FP8 -> 0.13;
    };
  }

  /** Four roundings to a 16-bit type; for fp32, room for long sums and a fast exponential. */
  private static double limit(Tensor row) {
    return switch (row.type()) {
      case BF16 -> 4 * 0x1p-8;
      case FP16 -> 4 * 0x1p-11;
      default -> 1e-4;
    };
  }
}
