package org.flashattn.samples.check;

import org.flashattn.DataType;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.Text;
import org.flashattn.testkit.Vectors;

/** How far a row of a result may lie from its fp64 value. */
public final class Tolerance {
  private Tolerance() {}

  /** Returns four roundings to a type; for fp32, room for long sums and a fast exponential. */
  public static double of(DataType type) {
    return switch (type) {
      case E4M3, MLA656 -> 4 * 0x1p-4;
      case BF16 -> 4 * 0x1p-8;
      case FP16 -> 4 * 0x1p-11;
      default -> 1e-4;
    };
  }

  /** On random normal inputs, a typical row of an inexact precision has under half of this. */
  static double of(DataType type, Precision precision) {
    return switch (precision) {
      case EXACT -> of(type);
      case FP16 -> Math.max(of(type), 0.01);
      case BF16 -> Math.max(of(type), of(DataType.BF16));
      case INT8 -> 0.09;
      case FP8 -> 0.13;
    };
  }

  /**
   * Returns a row's relative error.
   *
   * @param name says which row it is
   * @throws IllegalStateException if that is more than rounding explains
   */
  public static double check(String name, Tensor row, double[] expected) {
    return require(name, deviation(row, expected).relative(), of(row.type()));
  }

  static Deviation deviation(Tensor row, double[] expected) {
    return new Deviation().add(Vectors.widen(row.toFloatArray()), expected);
  }

  /** Returns an error, or throws {@link IllegalStateException} unless it is within the limit. */
  public static double require(String name, double error, double limit) {
    if (Double.isNaN(error) || error > limit) {
      throw new IllegalStateException(
          Text.format("wrong result: %s has an error of %.1e, over %.1e", name, error, limit));
    }
    return error;
  }
}
