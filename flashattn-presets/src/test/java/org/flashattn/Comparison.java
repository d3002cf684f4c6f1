package org.flashattn;

import java.util.Map;
import java.util.TreeMap;
import org.flashattn.Reference.Row;

/**
 * Holds a result to the reference.
 *
 * <p>An output element may be off by three roundings of the sum of its terms' magnitudes, and a
 * sequence's output, as a vector, by one and a half roundings of its length. A quantised cache's
 * numbers may be rounded to q's type first, for which these bounds are twelve and three.
 */
final class Comparison {
  /** Sequences with fewer elements are pooled, since the second bound is a statistical one. */
  private static final int OWN_GROUP = 512;

  private static final int SMALLEST_POOL = 64;

  private final Workload workload;
  private final Problem problem;
  private final String context;
  private final double roundoff;
  private final double negligible;
  private final double elementRoundings;
  private final double vectorRoundings;
  private final double lseSlack;

  /** The context begins each failure's message. */
  Comparison(Workload workload, String context) {
    this.workload = workload;
    this.context = context;
    problem = workload.problem;
    roundoff = Numbers.roundoff(problem.type);
    negligible = Numbers.negligible(problem.type);
    boolean quantised = problem.isQuantised();
    elementRoundings = quantised ? 12 : 3;
    vectorRoundings = quantised ? 3 : 1.5;
    // A GPU's tanh is approximate.
    double tanhSlack = problem.softcap == null ? 0 : 1e-3 * problem.softcap;
    lseSlack = quantised ? 12 * roundoff : 3e-4 + tanhSlack;
  }

  /** Checks a result that holds both tensors. */
  static void verify(Workload workload, AttentionResult result) {
    Comparison comparison = new Comparison(workload, workload.problem + ": " + result.output());
    comparison.output(result.output().toFloatArray());
    comparison.lse(result.lse().toFloatArray());
  }

  void output(float[] out) {
    Reference reference = workload.reference();
    double floor = 1e-3 * reference.largestMagnitude;
    Map<Integer, Squares> sequences = new TreeMap<>();
    for (Row row : reference.rows) {
      Squares squares = sequences.computeIfAbsent(row.sequence, b -> new Squares());
      int first = index(row) * problem.valueSize;
      for (int c = 0; c < problem.valueSize; c++) {
        double error = Math.abs(out[first + c] - row.out[c]);
        double bound =
            row.seesKeys
                ? roundoff * (elementRoundings * row.magnitude[c] + floor) + negligible
                : 0;
        if (!(error <= bound)) {
          throw failure(
              "out at %s, channel %s is %s; expected %s within %s"
                  .formatted(row, c, out[first + c], row.out[c], bound));
        }
        squares.add(1, error * error, row.out[c] * row.out[c], row.magnitude[c] * row.magnitude[c]);
      }
    }
    Squares pool = new Squares();
    sequences.forEach(
        (b, squares) -> {
          if (squares.count >= OWN_GROUP) {
            requireSmall("sequence " + b, squares);
          } else {
            pool.add(squares.count, squares.error, squares.value, squares.magnitude);
          }
        });
    if (pool.count >= SMALLEST_POOL) {
      requireSmall("the short sequences", pool);
    }
  }

  void lse(float[] lse) {
    for (Row row : workload.reference().rows) {
      double actual = lse[index(row)];
      double bound = Double.isFinite(row.lse) ? lseSlack + 4e-6 * Math.abs(row.lse) : 0;
      if (actual != row.lse && !(Math.abs(actual - row.lse) <= bound)) {
        throw failure(
            "lse at %s is %s; expected %s within %s".formatted(row, actual, row.lse, bound));
      }
    }
  }

  /**
   * Checks, for every row and not just the reference's, that it was written with a number if a
   * sequence owns it, and otherwise not at all.
   */
  void coverage(String name, float[] values, int channels) {
    int perToken = problem.queryHeads * channels;
    int[] starts = workload.q.starts;
    for (int at = 0; at < values.length; at++) {
      if (at == starts[0] * perToken) {
        at = starts[problem.batch()] * perToken;
      }
      if (at < values.length && values[at] != Placed.POISON) {
        throw failure(
            name + " was written at token " + at / perToken + ", which is in no sequence");
      }
    }
    for (int b = 0; b < problem.batch(); b++) {
      int first = starts[b] * perToken;
      int count = b == problem.spoiled ? 0 : problem.queries.lengths()[b] * perToken;
      for (int i = 0; i < count; i++) {
        float value = values[first + i];
        boolean sawNothing = value == Float.NEGATIVE_INFINITY && name.equals("lse");
        if (value == Placed.POISON || !(Float.isFinite(value) || sawNothing)) {
          throw failure(
              "%s at sequence %s, query %s, head %s, channel %s is %s"
                  .formatted(
                      name,
                      b,
                      i / perToken,
                      i % perToken / channels,
                      i % channels,
                      value == Placed.POISON ? "unwritten" : value));
        }
      }
    }
  }

  private void requireSmall(String what, Squares squares) {
    double length = Math.max(Math.sqrt(squares.value), 0.05 * Math.sqrt(squares.magnitude));
    double error = Math.sqrt(squares.error);
    if (error > vectorRoundings * roundoff * length + negligible * Math.sqrt(squares.count)) {
      throw failure(
          "out of %s has a relative error of %s; expected at most %s"
              .formatted(what, error / length, vectorRoundings * roundoff));
    }
  }

  private int index(Row row) {
    return (workload.q.starts[row.sequence] + row.query) * problem.queryHeads + row.head;
  }

  private AssertionError failure(String message) {
    return new AssertionError(context + ": " + message);
  }

  /** Sums of squares over some elements. */
  private static final class Squares {
    int count;
    double error;
    double value;
    double magnitude;

    void add(int count, double error, double value, double magnitude) {
      this.count += count;
      this.error += error;
      this.value += value;
      this.magnitude += magnitude;
    }
  }
}
