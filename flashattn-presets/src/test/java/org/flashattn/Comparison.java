package org.flashattn;

import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.function.ToDoubleFunction;
import org.flashattn.ExpectedRows.Row;
import org.flashattn.testkit.AttentionRow;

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
  private final double scoreError;

  /** Null for an exact kernel. */
  private final Approximation approximation;

  /** The context begins each failure's message. */
  Comparison(Workload workload, String context) {
    this(workload, context, null);
  }

  Comparison(Workload workload, String context, Approximation approximation) {
    this.approximation = approximation;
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
    double exactSlack = quantised ? 12 * roundoff : 3e-4 + tanhSlack;
    lseSlack = approximation == null ? exactSlack : approximation.lseSlack();
    scoreError = approximation == null ? 4e-6 : Approximation.SCORE_ERROR;
  }

  /** Checks a result that holds both tensors. */
  static void verify(Workload workload, AttentionResult result) {
    Comparison comparison = new Comparison(workload, workload.problem + ": " + result.output());
    comparison.output(result.output().toFloatArray());
    comparison.lse(result.lse().toFloatArray());
  }

  void output(float[] out) {
    if (approximation != null) {
      approximation.output(workload, out, context);
      return;
    }
    ExpectedRows reference = workload.reference();
    double floor = 1e-3 * reference.largestMagnitude;
    Mismatches wrong = new Mismatches("out", "sequence", "query", "head", "channel");
    Map<Integer, Squares> sequences = new TreeMap<>();
    for (Row row : reference.rows) {
      Squares squares = sequences.computeIfAbsent(row.sequence, b -> new Squares());
      int first = index(row) * problem.valueSize;
      for (int c = 0; c < problem.valueSize; c++) {
        float actual = out[first + c];
        double bound =
            row.seesKeys
                ? roundoff * (elementRoundings * row.magnitude[c] + floor) + negligible
                : 0;
        if (Mismatches.isOff(actual, row.out[c], bound)) {
          wrong.add(actual, row.out[c], bound, row.sequence, row.query, row.head, c);
        }
        squares.add(actual - row.out[c], row.out[c], row.magnitude[c]);
      }
    }
    wrong.requireNone(context);
    Squares pool = new Squares();
    sequences.forEach(
        (b, squares) -> {
          if (squares.count >= OWN_GROUP) {
            requireSmall("sequence " + b, squares);
          } else {
            pool.add(squares);
          }
        });
    if (pool.count >= SMALLEST_POOL) {
      requireSmall("the short sequences", pool);
    }
  }

  void lse(float[] lse) {
    statistic("lse", lse, row -> row.lse, scoreError);
  }

  void statistics(float[] rowMax, float[] rowSum) {
    statistic("row_max", rowMax, row -> row.max, scoreError);
    statistic("row_sum", rowSum, row -> row.sum, lseSlack);
  }

  /** Checks every entry and its sign. Those of hidden keys must be 0. */
  void probabilities(float[] actual) {
    long[] shape = Table.fullShape(problem);
    int queries = (int) shape[2];
    int keys = (int) shape[3];
    double[] expected = new double[actual.length];
    for (Row row : workload.reference().rows) {
      AttentionRow exact = row.attention;
      int first = ((row.sequence * problem.queryHeads + row.head) * queries + row.query) * keys;
      for (int key = exact.range().first(); key < exact.range().end(); key++) {
        double sign = exact.dropoutFactor(key) == 0 ? -1 : 1;
        expected[first + key] = sign * exact.probability(key);
      }
    }
    Mismatches wrong = new Mismatches("probs", "sequence", "head", "query", "key");
    for (int at = 0; at < actual.length; at++) {
      double size = Math.abs(expected[at]);
      double bound = size == 0 ? 0 : elementRoundings * roundoff * size + 1e-6;
      boolean flipped = size > 1e-30 && Math.copySign(1, actual[at]) * expected[at] < 0;
      if (flipped || Mismatches.isOff(actual[at], expected[at], bound)) {
        int row = at / keys;
        int head = row / queries;
        int[] place = {
          head / problem.queryHeads, head % problem.queryHeads, row % queries, at % keys
        };
        wrong.add(actual[at], expected[at], bound, place);
      }
    }
    wrong.requireNone(context);
  }

  /**
   * Checks, for every row and not just the reference's, that it was written with a number if a
   * sequence owns it, as one that sees nothing if it is padding, and otherwise not at all.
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
    Mismatches wrong = new Mismatches(name, "sequence", "query", "head", "channel");
    boolean isLogarithm = name.equals("lse") || name.equals("row_max");
    for (int b = 0; b < problem.batch(); b++) {
      int first = starts[b] * perToken;
      int count = b == problem.spoiled ? 0 : problem.queries.lengths()[b] * perToken;
      for (int i = 0; i < count; i++) {
        float value = values[first + i];
        boolean mayBeInfinite =
            isLogarithm
                && (value == Float.NEGATIVE_INFINITY
                    || value == problem.sink(i % problem.queryHeads));
        if (value == Placed.POISON || !(Float.isFinite(value) || mayBeInfinite)) {
          wrong.addNonNumber(value, b, i / perToken, i % perToken / channels, i % channels);
        }
      }
      float blank = isLogarithm ? Float.NEGATIVE_INFINITY : 0;
      int end = (starts[b + 1] - starts[b]) * perToken;
      for (int i = problem.queries.lengths()[b] * perToken; i < end; i++) {
        if (values[first + i] != blank) {
          wrong.add(
              values[first + i], blank, 0, b, i / perToken, i % perToken / channels, i % channels);
        }
      }
    }
    wrong.requireNone(context);
  }

  private void statistic(String name, float[] actual, ToDoubleFunction<Row> of, double relative) {
    Mismatches wrong = new Mismatches(name, "sequence", "query", "head");
    for (Row row : workload.reference().rows) {
      double expected = of.applyAsDouble(row);
      double bound = Double.isFinite(row.lse) ? lseSlack + relative * Math.abs(expected) : 0;
      if (Mismatches.isOff(actual[index(row)], expected, bound)) {
        wrong.add(actual[index(row)], expected, bound, row.sequence, row.query, row.head);
      }
    }
    wrong.requireNone(context);
  }

  private void requireSmall(String what, Squares squares) {
    Optional<String> report =
        squares.report("out of " + what, vectorRoundings * roundoff, negligible);
    if (report.isPresent()) {
      throw failure(report.get());
    }
  }

  private int index(Row row) {
    return (workload.q.starts[row.sequence] + row.query) * problem.queryHeads + row.head;
  }

  private AssertionError failure(String message) {
    return new AssertionError(context + ": " + message);
  }
}
