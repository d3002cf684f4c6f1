package org.flashattn;

import java.util.Arrays;
import java.util.Objects;
import java.util.stream.IntStream;

/**
 * The gradients by their definition, in fp64. The work falls into groups, each one sequence's one
 * key head with its query heads; of a large problem only a sample of the groups is solved.
 */
final class GradientReference {
  /** Multiply-adds of the forward pass beyond which groups are sampled: more on more cores. */
  private static final double BUDGET =
      3e7 * Math.min(Runtime.getRuntime().availableProcessors(), 12);

  /** A gradient's rows of channels. A row that is null is 0, unless its group is not solved. */
  static final class Gradient {
    final double[][] value;

    /** The same sums over absolute values, which rounding errors scale with. */
    final double[][] magnitude;

    final int channels;

    private Gradient(int elements, int channels) {
      this.channels = channels;
      value = new double[elements / channels][];
      magnitude = new double[elements / channels][];
    }

    double largestMagnitude() {
      return Arrays.stream(magnitude)
          .filter(Objects::nonNull)
          .flatMapToDouble(Arrays::stream)
          .max()
          .orElse(0);
    }

    /**
     * Adds a multiple of the input row {@code terms[from]} to the row that starts at {@code at}.
     */
    private void add(int at, double factor, double factorMagnitude, float[] terms, int from) {
      int row = at / channels;
      if (value[row] == null) {
        value[row] = new double[channels];
        magnitude[row] = new double[channels];
      }
      double[] values = value[row];
      double[] magnitudes = magnitude[row];
      for (int c = 0; c < channels; c++) {
        double term = terms[from + c];
        values[c] += factor * term;
        magnitudes[c] += factorMagnitude * Math.abs(term);
      }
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

  GradientReference(Workload data) {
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
        pairs += Band.of(problem, b, i).size();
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
  private static boolean hasOneKey(ExactRow softmax) {
    double[] weights = Arrays.stream(softmax.probability).filter(p -> p > 0).limit(2).toArray();
    return weights.length == 1 && weights[0] > 0.5;
  }

  private void solveRow(int b, int query, int head) {
    ExactRow softmax = new ExactRow(data, b, query, head);
    int keyHead = problem.keyHeadOf(head);
    int queryAt = data.q.at(b, query, head);
    int outAt = data.dOut.at(b, query, head);
    float[] dOut = data.dOut.data;

    double dLse = data.dLse == null ? 0 : data.dLse.data[data.dLse.at(b, query, head)];
    double delta = -dLse;
    double deltaMagnitude = Math.abs(dLse);
    double[] out = new Reference.Row(data, b, query, head, softmax).out;
    boolean isOneValue = hasOneKey(softmax);
    for (int c = 0; c < out.length; c++) {
      out[c] = isOneValue ? Numbers.round((float) out[c], problem.type) : out[c];
      delta += dOut[outAt + c] * out[c];
      deltaMagnitude += Math.abs(dOut[outAt + c] * out[c]);
    }

    for (int n = 0; n < softmax.band.size(); n++) {
      double p = softmax.probability[n];
      if (p > 0) {
        int keyAt = data.k.at(b, softmax.band.first() + n, keyHead);
        int valueAt = data.v.at(b, softmax.band.first() + n, keyHead);
        double gain = softmax.gain[n];
        double dP = gain * ExactRow.dot(dOut, outAt, data.v.data, valueAt, out.length);
        double dS = p * (dP - delta) * softmax.slope[n];
        double dSMagnitude = p * (Math.abs(dP) + deltaMagnitude) * Math.abs(softmax.slope[n]);
        dq.add(queryAt, dS, dSMagnitude, data.k.data, keyAt);
        dk.add(keyAt, dS, dSMagnitude, data.q.data, queryAt);
        dv.add(valueAt, p * gain, p * gain, dOut, outAt);
      }
    }
    if (problem.sinks != null) {
      double share = ExactRow.exp(problem.sink(head), softmax.max) / Math.max(softmax.sum, 1);
      synchronized (dSinks) {
        dSinks.add(head, -share * delta, share * deltaMagnitude, new float[] {1}, 0);
      }
    }
  }
}
