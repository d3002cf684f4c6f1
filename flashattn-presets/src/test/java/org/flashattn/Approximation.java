package org.flashattn;

import java.util.LinkedHashMap;
import java.util.Map;
import org.flashattn.ExpectedRows.Row;

/**
 * The bounds for a kernel that is inexact by design. One rounding to e4m3 has a relative error of
 * 2.7% in the root mean square, and of 6.3% at most.
 *
 * @param limit the relative error of the output of each sequence's each head, as a vector
 * @param lseSlack the absolute error of each statistic
 */
record Approximation(double limit, double lseSlack) {
  /** What the plan of the Hopper kernel for 8-bit attention says. */
  static final String KERNEL = "wgmma 8-bit forward";

  /** The fp8 tensor cores cut each term of a sum off at this share of the sum so far. */
  static final double LAST_PLACE = 0x1p-13;

  /** What that takes off a score whose terms all have one sign, relative to it. */
  static final double SCORE_ERROR = 16 * LAST_PLACE;

  /** The limit is a statistical one. A single row, or fewer than these, may be further off. */
  private static final int ENOUGH_ROWS = 32;

  private static final double ROW_FACTOR = 3;

  /** The bounds for a rig's call; null if it takes an exact kernel. */
  static Approximation of(Rig rig) {
    Problem problem = rig.workload.problem;
    String kernel = rig.call.plan().kernel();
    if (problem.eightBit != null) {
      // The probabilities are rounded to e4m3, and so is an int8 v.
      double limit = problem.eightBit.types().get(2) == DataType.INT8 ? 0.05 : 0.04;
      return kernel.contains(KERNEL) ? new Approximation(limit, 0.02) : null;
    }
    if (problem.precision == Precision.EXACT || kernel.equals(exactKernel(rig))) {
      return null;
    }
    return switch (problem.precision) {
      case INT8 -> new Approximation(0.05, 0.15);
      case FP8 -> new Approximation(0.08, 0.35);
      default -> new Approximation(0.005, 0.02);
    };
  }

  private static String exactKernel(Rig rig) {
    Attention exact = rig.workload.problem.attention().precision(Precision.EXACT);
    try (PreparedCall call = exact.prepare(rig.stream, rig.inputs, rig.result)) {
      return call.plan().kernel();
    }
  }

  /** How far large scores scatter, and with them the weights, as their terms are cut off. */
  private static double scoreNoise(Workload workload) {
    Problem problem = workload.problem;
    if (problem.eightBit == null || problem.eightBit.types().get(0) == DataType.INT8) {
      return 0;
    }
    double largest =
        workload.reference().rows.stream()
            .filter(row -> row.seesKeys)
            .mapToDouble(row -> Math.abs(row.max))
            .max()
            .orElse(0);
    return Math.min(largest, 128) * LAST_PLACE * Math.sqrt(problem.headSize / 12.0);
  }

  /** Checks each row, so that one bad tile shows, and then each sequence's each head. */
  void output(Workload workload, float[] out, String context) {
    Problem problem = workload.problem;
    double negligible = Numbers.negligible(problem.type);
    double rowLimit = problem.rowError == null ? ROW_FACTOR * limit : problem.rowError;
    Mismatches wrong = new Mismatches("out's relative error", "sequence", "query", "head");
    Map<String, Squares> heads = new LinkedHashMap<>();
    for (Row row : workload.reference().rows) {
      int token = workload.q.starts[row.sequence] + row.query;
      int first = (token * problem.queryHeads + row.head) * problem.valueSize;
      Squares squares = new Squares();
      for (int c = 0; c < problem.valueSize; c++) {
        squares.add(out[first + c] - row.out[c], row.out[c], row.magnitude[c]);
      }
      if (squares.exceeds(rowLimit, negligible)) {
        wrong.add((float) squares.relativeError(), 0, rowLimit, row.sequence, row.query, row.head);
      }
      if (row.seesKeys) {
        String name = "out of sequence " + row.sequence + ", head " + row.head;
        heads.computeIfAbsent(name, unused -> new Squares()).add(squares);
      }
    }
    wrong.requireNone(context);
    double headLimit = Math.hypot(limit, scoreNoise(workload));
    heads.forEach(
        (name, squares) -> {
          if (squares.count >= ENOUGH_ROWS * problem.valueSize
              && squares.exceeds(headLimit, negligible)) {
            throw new AssertionError(
                context + ": " + squares.report(name, headLimit, negligible).orElseThrow());
          }
        });
  }
}
