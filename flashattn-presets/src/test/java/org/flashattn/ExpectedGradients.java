package org.flashattn;

import java.util.Arrays;
import java.util.Objects;
import java.util.stream.IntStream;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.RowGradients;
import org.flashattn.testkit.RowSoftmax;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;

/**
 * The gradients that the fp64 reference gives. The work falls into groups, each one sequence's one
 * key head with its query heads; of a large problem only a sample of the groups is solved.
 */
final class ExpectedGradients {
  /** Multiply-adds of the forward pass beyond which groups are sampled: more on more cores. */
  private static final double BUDGET =
      3e7 * Math.min(Runtime.getRuntime().availableProcessors(), 12);

  /** A gradient's rows of channels. A row that is null is 0, unless its group is not solved. */
  static final class Gradient {
    final VectorSum[] rows;
    final int channels;

    private Gradient(int elements, int channels) {
      this.channels = channels;
      rows = new VectorSum[elements / channels];
    }

    double largestMagnitude() {
      return Arrays.stream(rows)
          .filter(Objects::nonNull)
          .flatMapToDouble(row -> Arrays.stream(row.magnitude()))
          .max()
          .orElse(0);
    }

    /** The row that starts at an element, to add a term to. */
    private VectorSum rowAt(int element) {
      int row = element / channels;
      if (rows[row] == null) {
        rows[row] = new VectorSum(channels);
      }
      return rows[row];
    }
  }

  final Gradient dq;
  final Gradient dk;
  final Gradient dv;

  /** A row of one channel for each head. */
  final Gradient dSinks;

  private final Workload data;
  private final Problem problem;
  private final int step;

  ExpectedGradients(Workload data) {
    this.data = data;
    problem = data.problem;
    dq = new Gradient(data.q.data.length, problem.headSize);
    dk = new Gradient(data.k.data.length, problem.headSize);
    dv = new Gradient(data.v.data.length, problem.valueSize);
    dSinks = new Gradient(problem.queryHeads, 1);
    step = sampling();
    IntStream.range(0, problem.batch() * problem.keyHeads)
        .parallel()
        .forEach(group -> solveGroup(group / problem.keyHeads, group % problem.keyHeads));
  }

  boolean solves(int sequence, int keyHead) {
    return sequence != problem.spoiled && (sequence + keyHead) % step == 0;
  }

  /** A sink's gradient sums over all sequences, and so rules sampling out. */
  private int sampling() {
    double pairs = 0;
    for (int b = 0; b < problem.batch(); b++) {
      for (int i = 0; i < problem.queries.lengths()[b]; i++) {
        pairs += problem.keysSeenBy(b, i).size();
      }
    }
    double work =
        data.density() * pairs * problem.queryHeads * (problem.headSize + problem.valueSize);
    return problem.sinks == null ? (int) (work / BUDGET) | 1 : 1;
  }

  private void solveGroup(int b, int keyHead) {
    int size = problem.queryHeads / problem.keyHeads;
    for (int head = keyHead * size; solves(b, keyHead) && head < (keyHead + 1) * size; head++) {
      for (int query = 0; query < problem.queries.lengths()[b]; query++) {
        solveRow(b, query, head);
      }
    }
  }

  /**
   * Whether a row has one key, which outweighs any sink. Its dP and delta then cancel, and what is
   * left of dq and dk comes from the rounding of the output that backward is given. That rounding
   * is known, as the output is a multiple of one value, so the reference starts from it too.
   */
  private static boolean hasOneKey(RowSoftmax softmax) {
    double[] weights = Arrays.stream(softmax.probabilities()).filter(p -> p > 0).limit(2).toArray();
    return weights.length == 1 && weights[0] > 0.5;
  }

  private void solveRow(int b, int query, int head) {
    AttentionRow row = data.attend(b, query, head);
    Rows values = data.values(b, head);
    double[] out = row.output(values).value();
    if (hasOneKey(row.softmax())) {
      Arrays.setAll(out, c -> Numbers.round((float) out[c], problem.type));
    }
    double dLse = data.dLse == null ? 0 : data.dLse.data[data.dLse.at(b, query, head)];
    RowGradients terms = row.backward(values, out, data.dOut.rows(b, head).get(query), dLse);

    int keyHead = problem.keyHeadOf(head);
    boolean hasTerms = false;
    for (int key = row.range().first(); key < row.range().end(); key++) {
      if (row.probability(key) > 0) {
        hasTerms = true;
        terms.addDk(key, dk.rowAt(data.k.at(b, key, keyHead)));
        terms.addDv(key, dv.rowAt(data.v.at(b, key, keyHead)));
      }
    }
    dq.rows[data.q.at(b, query, head) / dq.channels] = hasTerms ? terms.dq() : null;
    if (problem.sinks != null) {
      synchronized (dSinks) {
        terms.addDSink(dSinks.rowAt(head));
      }
    }
  }
}
