package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Attention by its definition, in fp64, for all of a workload's rows or for a sample of them. */
final class Reference {
  /** Multiply-adds beyond which rows are sampled. */
  private static final double BUDGET = 8e7;

  /** Less than any kernel's tile of queries, so that each tile has a row in the sample. */
  private static final int WIDEST_SAMPLING = 61;

  /** The right results for one query's one head. */
  static final class Row {
    final int sequence;
    final int query;
    final int head;
    final double[] out;

    /** The same sums as {@code out} over absolute values, which rounding errors scale with. */
    final double[] magnitude;

    double lse;
    boolean seesKeys;

    private Row(int sequence, int query, int head, int channels) {
      this.sequence = sequence;
      this.query = query;
      this.head = head;
      out = new double[channels];
      magnitude = new double[channels];
    }

    @Override
    public String toString() {
      return "sequence %s, query %s, head %s".formatted(sequence, query, head);
    }
  }

  final List<Row> rows = new ArrayList<>();
  final double largestMagnitude;
  private final Workload workload;
  private final Problem problem;

  Reference(Workload workload) {
    this.workload = workload;
    problem = workload.problem;
    int step = sampling();
    for (int b = 0; b < problem.batch(); b++) {
      int queries = b == problem.spoiled ? 0 : problem.queries.lengths()[b];
      for (int i = 0; i < queries; i++) {
        for (int h = 0; h < problem.queryHeads; h++) {
          if ((i + 2 * h + b) % step == 0 || i == queries - 1 || problem.watched.contain(i, h)) {
            rows.add(new Row(b, i, h, problem.valueSize));
          }
        }
      }
    }
    rows.parallelStream().forEach(this::solve);
    largestMagnitude =
        rows.stream().flatMapToDouble(r -> Arrays.stream(r.magnitude)).max().orElse(0);
  }

  private int sampling() {
    double pairs = 0;
    for (int b = 0; b < problem.batch(); b++) {
      pairs += (double) problem.queries.lengths()[b] * problem.keys.lengths()[b];
    }
    double work = pairs * problem.queryHeads * (problem.headSize + problem.valueSize);
    return Math.min((int) (work / BUDGET) | 1, WIDEST_SAMPLING);
  }

  private boolean sees(long position, int key) {
    return !(problem.causal && key > position)
        && (problem.left == null || position - key <= problem.left)
        && (problem.right == null || key - position <= problem.right);
  }

  private void solve(Row row) {
    int b = row.sequence;
    int keys = problem.keys.lengths()[b];
    int keyHead = row.head / (problem.queryHeads / problem.keyHeads);
    long position = row.query + problem.diagonalOf(b);
    double slope = problem.slope(row.head);
    double sink = problem.sink(row.head);
    int query = workload.q.at(b, row.query, row.head);

    double[] scores = new double[keys];
    double top = Double.NEGATIVE_INFINITY;
    for (int j = 0; j < keys; j++) {
      scores[j] =
          sees(position, j)
              ? score(dot(query, workload.k.at(b, j, keyHead)))
                  - slope * Math.abs((double) position - j)
              : Double.NEGATIVE_INFINITY;
      top = Math.max(top, scores[j]);
    }
    row.seesKeys = top != Double.NEGATIVE_INFINITY;
    if (!row.seesKeys) {
      row.lse = sink;
      return;
    }
    top = Math.max(top, sink);
    double sum = Math.exp(sink - top);
    for (int j = 0; j < keys; j++) {
      scores[j] = Math.exp(scores[j] - top);
      sum += scores[j];
    }
    row.lse = top + Math.log(sum);
    for (int j = 0; j < keys; j++) {
      if (scores[j] > 0) {
        accumulate(row, scores[j] / sum, workload.v.at(b, j, keyHead));
      }
    }
  }

  private double score(double product) {
    double x = problem.effectiveScale() * product;
    return problem.softcap == null ? x : problem.softcap * Math.tanh(x / problem.softcap);
  }

  private double dot(int query, int key) {
    float[] q = workload.q.data;
    float[] k = workload.k.data;
    double sum = 0;
    for (int c = 0; c < problem.headSize; c++) {
      sum += (double) q[query + c] * k[key + c];
    }
    return sum;
  }

  private void accumulate(Row row, double probability, int value) {
    float[] v = workload.v.data;
    for (int c = 0; c < row.out.length; c++) {
      double term = probability * v[value + c];
      row.out[c] += term;
      row.magnitude[c] += Math.abs(term);
    }
  }
}
