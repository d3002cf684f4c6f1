package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.fail;

import java.util.Arrays;
import org.flashattn.DataType;
import org.flashattn.testkit.VectorSum;

/**
 * Holds results to fp64 values. As for an unsharded call, an element may be off by three roundings
 * of the sum of its terms' magnitudes.
 */
final class Expected {
  private Expected() {}

  static VectorSum[] zeros(long rows, int channels) {
    VectorSum[] sums = new VectorSum[(int) rows];
    Arrays.setAll(sums, row -> new VectorSum(channels));
    return sums;
  }

  static void assertRows(String name, float[] actual, VectorSum[] rows, DataType type) {
    double roundoff =
        switch (type) {
          case FP16 -> 0x1p-11;
          case BF16 -> 0x1p-8;
          default -> 2e-5;
        };
    double negligible = type == DataType.FP16 ? 0x1p-24 : 1e-30;
    int channels = rows[0].value().length;
    assertThat(actual).as(name).hasSize(rows.length * channels);
    double floor =
        1e-3
            * Arrays.stream(rows)
                .flatMapToDouble(row -> Arrays.stream(row.magnitude()))
                .max()
                .orElseThrow();
    for (int i = 0; i < actual.length; i++) {
      VectorSum row = rows[i / channels];
      double expected = row.value()[i % channels];
      double bound = roundoff * (3 * row.magnitude()[i % channels] + floor) + negligible;
      if (!isNear(actual[i], expected, bound)) {
        fail(
            "%s has %s in row %s; expected %s within %s",
            name, actual[i], i / channels, expected, bound);
      }
    }
  }

  static void assertLse(float[] actual, double[] expected) {
    assertThat(actual).hasSize(expected.length);
    for (int i = 0; i < actual.length; i++) {
      double bound = Double.isFinite(expected[i]) ? 3e-4 + 4e-6 * Math.abs(expected[i]) : 0;
      if (!isNear(actual[i], expected[i], bound)) {
        fail("lse has %s in row %s; expected %s", actual[i], i, expected[i]);
      }
    }
  }

  private static boolean isNear(double actual, double expected, double bound) {
    return actual == expected || Math.abs(actual - expected) <= bound;
  }
}
