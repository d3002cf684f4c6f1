package org.flashattn.samples.check;

import java.util.stream.IntStream;
import org.flashattn.Tensor;
import org.flashattn.testkit.Rows;

/** Compares a result in shards with the unsharded one. Each check throws if they differ. */
public final class Difference {
  private static final double LSE_LIMIT = 1e-3;

  private Difference() {}

  /** Returns the worst row's difference, as a share of its size. */
  public static double checkOutput(Tensor actual, Tensor expected) {
    return checkRows("the worst row", actual, expected, /* pooled= */ false);
  }

  /** Likewise. A row's terms may cancel, so each counts as no smaller than the average one. */
  public static double checkGradient(String name, Tensor actual, Tensor expected) {
    return checkRows("the worst row of " + name, actual, expected, /* pooled= */ true);
  }

  /** Returns the largest difference. */
  public static double checkLse(Tensor actual, Tensor expected) {
    float[] a = actual.toFloatArray();
    float[] b = expected.toFloatArray();
    double gap =
        IntStream.range(0, a.length).mapToDouble(i -> Math.abs(a[i] - b[i])).reduce(0, Math::max);
    return Tolerance.require("the worst lse", gap, LSE_LIMIT);
  }

  private static double checkRows(String name, Tensor actual, Tensor expected, boolean pooled) {
    int size = (int) expected.size(-1);
    float[] values = expected.toFloatArray();
    int rows = values.length / size;
    double least =
        pooled
            ? IntStream.range(0, values.length).mapToDouble(i -> values[i] * values[i]).sum() / rows
            : 0;
    Rows a = Rows.packed(actual.toFloatArray(), size);
    Rows b = Rows.packed(values, size);
    double worst =
        IntStream.range(0, rows)
            .mapToDouble(row -> new Deviation().add(a.get(row), b.get(row)).relative(least))
            .reduce(0, Math::max);
    return Tolerance.require(name, worst, Tolerance.of(expected.type()));
  }
}
