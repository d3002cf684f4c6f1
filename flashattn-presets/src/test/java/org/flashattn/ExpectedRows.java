package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.VectorSum;

/** What the fp64 reference gives for all of a workload's rows, or for a sample of them. */
final class ExpectedRows {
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
    final AttentionRow attention;

    Row(Workload data, int sequence, int query, int head) {
      this.sequence = sequence;
      this.query = query;
      this.head = head;
      AttentionRow row = data.attend(sequence, query, head);
      attention = data.problem.probabilities == null ? null : row;
      lse = row.softmax().lse();
      max = row.softmax().max();
      sum = row.softmax().sum();
      seesKeys = !row.softmax().isEmpty();
      VectorSum output = row.output(data.values(sequence, head));
      out = output.value();
      magnitude = output.magnitude();
    }
  }

  final List<Row> rows;
  final double largestMagnitude;
  private final Problem problem;

  ExpectedRows(Workload workload) {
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
    rows = sample.parallelStream().map(at -> new Row(workload, at[0], at[1], at[2])).toList();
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
}
