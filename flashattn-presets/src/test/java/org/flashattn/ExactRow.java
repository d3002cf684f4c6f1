package org.flashattn;

import java.util.BitSet;
import java.util.function.IntPredicate;

/** One query's one head by the definition, in fp64. The arrays are over the keys of its band. */
final class ExactRow {
  final Band band;
  final double[] probability;

  /** Dropout's factor: 0 where it drops, and 1 without it. */
  final double[] gain;

  /** A score's derivative by the product of the query and the key. */
  final double[] slope;

  final boolean seesKeys;

  /** The largest score or sink. */
  final double max;

  final double sum;
  final double lse;

  ExactRow(Workload data, int sequence, int query, int head) {
    Problem problem = data.problem;
    band = Band.of(problem, sequence, query);
    slope = new double[band.size()];
    probability = scores(data, sequence, query, head);
    gain = gains(problem.dropout, sequence, query, head);

    double top = Double.NEGATIVE_INFINITY;
    for (double score : probability) {
      top = Math.max(top, score);
    }
    seesKeys = top != Double.NEGATIVE_INFINITY;
    max = Math.max(top, problem.sink(head));
    double total = exp(problem.sink(head), max);
    for (int n = 0; n < probability.length; n++) {
      probability[n] = exp(probability[n], max);
      total += probability[n];
    }
    for (int n = 0; seesKeys && n < probability.length; n++) {
      probability[n] /= total;
    }
    sum = total;
    lse = max + Math.log(total);
  }

  /**
   * e^(x - origin), which is 0 for a hidden x even if all are hidden, and 1 at an infinite origin.
   */
  static double exp(double x, double origin) {
    if (x == Double.NEGATIVE_INFINITY) {
      return 0;
    }
    return x == origin ? 1 : Math.exp(x - origin);
  }

  static double dot(float[] a, int aAt, float[] b, int bAt, int channels) {
    double sum = 0;
    for (int c = 0; c < channels; c++) {
      sum += (double) a[aAt + c] * b[bAt + c];
    }
    return sum;
  }

  private double[] scores(Workload data, int b, int query, int head) {
    Problem problem = data.problem;
    long position = query + problem.diagonalOf(b);
    double scale = problem.effectiveScale();
    double alibi = problem.slope(head);
    int queryAt = data.q.at(b, query, head);
    BitSet kept = data.blocks == null ? null : data.blocks.keptBy(b, head, query);
    int[] counts = data.indices == null ? null : data.indices.counts(b, query);
    double[] scores = new double[band.size()];
    for (int n = 0; n < scores.length; n++) {
      int key = band.first() + n;
      boolean isKept = kept == null || kept.get(data.blocks.blockOf(key));
      int count = counts == null ? 1 : counts[key];
      if (!isKept || count == 0 || (data.mask != null && !data.mask.shows(b, head, query, key))) {
        scores[n] = Double.NEGATIVE_INFINITY;
        continue;
      }
      int keyAt = data.k.at(b, key, problem.keyHeadOf(head));
      double x = scale * dot(data.q.data, queryAt, data.k.data, keyAt, problem.headSize);
      slope[n] = scale;
      if (problem.softcap != null) {
        double tanh = Math.tanh(x / problem.softcap);
        x = problem.softcap * tanh;
        slope[n] *= 1 - tanh * tanh;
      }
      double bias = data.bias == null ? 0 : data.bias.at(b, head, query, key);
      scores[n] = x + bias - alibi * Math.abs((double) position - key);
      if (count > 1) {
        // This weighs the key as often as it is listed. It is right for all but the row statistics.
        scores[n] += Math.log(count);
      }
    }
    return scores;
  }

  private double[] gains(DropoutMask dropout, int b, int query, int head) {
    IntPredicate keeps = dropout == null ? key -> true : dropout.row(b, head, query);
    double kept = dropout == null ? 1 : 1 / (1 - dropout.share());
    double[] gains = new double[band.size()];
    for (int n = 0; n < gains.length; n++) {
      gains[n] = keeps.test(band.first() + n) ? kept : 0;
    }
    return gains;
  }
}
