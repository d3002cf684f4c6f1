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

    final double lse;
    final double max;
    final double sum;
    final boolean seesKeys;

    /** Null unless the problem asks for the probabilities. */
    final ExactRow softmax;

    Row(Workload data, int sequence, int query, int head, ExactRow softmax) {
      this.sequence = sequence;
      this.query = query;
      this.head = head;
      this.softmax = data.problem.probabilities == null ? null : softmax;
      lse = softmax.lse;
      max = softmax.max;
      sum = softmax.sum;
      seesKeys = softmax.seesKeys;
      out = new double[data.problem.valueSize];
      magnitude = new double[out.length];
      int keyHead = data.problem.keyHeadOf(head);
      for (int n = 0; n < softmax.band.size(); n++) {
        double weight = softmax.probability[n] * softmax.gain[n];
        if (weight > 0) {
          accumulate(weight, data.v.data, data.v.at(sequence, softmax.band.first() + n, keyHead));
        }
      }
    }

    private void accumulate(double weight, float[] v, int at) {
      for (int c = 0; c < out.length; c++) {
        double term = weight * v[at + c];
        out[c] += term;
        magnitude[c] += Math.abs(term);
      }
    }
  }

  final List<Row> rows;
  final double largestMagnitude;
  private final Problem problem;

  Reference(Workload workload) {
    problem = workload.problem;
    int step = problem.probabilities == null ? sampling(workload.density()) : 1;
    List<int[]> sample = new ArrayList<>();
    for (int b = 0; b < problem.batch(); b++) {
      int queries = b == problem.spoiled ? 0 : problem.queries.lengths()[b];
      for (int i = 0; i < queries; i++) {
        for (int h = 0; h < problem.queryHeads; h++) {
          boolean isDue = (i + 2 * h + b) % step == 0 || i == queries - 1;
          if ((isDue && (i + h + b) % problem.thinning == 0) || problem.watched.contain(i, h)) {
            sample.add(new int[] {b, i, h});
          }
        }
      }
    }
    rows = sample.parallelStream().map(at -> solve(workload, at[0], at[1], at[2])).toList();
    largestMagnitude =
        rows.stream().flatMapToDouble(r -> Arrays.stream(r.magnitude)).max().orElse(0);
  }

  private int sampling(double density) {
    double pairs = 0;
    for (int b = 0; b < problem.batch(); b++) {
      pairs += (double) problem.queries.lengths()[b] * problem.keys.lengths()[b];
    }
    double heads = (double) problem.queryHeads / problem.thinning;
    double work = density * pairs * heads * (problem.headSize + problem.valueSize);
    return Math.min((int) (work / BUDGET) | 1, WIDEST_SAMPLING);
  }

  private static Row solve(Workload data, int sequence, int query, int head) {
    return new Row(data, sequence, query, head, new ExactRow(data, sequence, query, head));
  }
}
