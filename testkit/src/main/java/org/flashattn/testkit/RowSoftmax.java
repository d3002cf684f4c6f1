package org.flashattn.testkit;

import java.util.OptionalDouble;

/** The softmax of one row of scores. A score of negative infinity is hidden. */
public final class RowSoftmax {
  private static final double HIDDEN = Double.NEGATIVE_INFINITY;

  private final double[] probabilities;
  private final double sinkProbability;
  private final boolean isEmpty;
  private final double max;
  private final double sum;

  private RowSoftmax(double[] scores, double sink, OptionalDouble knownLse) {
    double largestScore = HIDDEN;
    for (double score : scores) {
      largestScore = Math.max(largestScore, score);
    }
    isEmpty = largestScore == HIDDEN;
    max = knownLse.orElse(Math.max(largestScore, sink));

    probabilities = new double[scores.length];
    double total = weight(sink);
    for (int n = 0; n < scores.length; n++) {
      probabilities[n] = weight(scores[n]);
      total += probabilities[n];
    }
    sum = knownLse.isPresent() ? 1 : total;
    for (int n = 0; !isEmpty && n < scores.length; n++) {
      probabilities[n] /= sum;
    }
    sinkProbability = sink == HIDDEN ? 0 : weight(sink) / sum;
  }

  /** Returns the softmax of the scores. */
  public static RowSoftmax of(double[] scores) {
    return of(scores, HIDDEN);
  }

  /**
   * Returns the softmax of the scores beside one more, the sink. The lse of a row's other columns
   * can stand as the sink, which then gets the probability of all of them together.
   */
  public static RowSoftmax of(double[] scores, double sink) {
    return new RowSoftmax(scores, sink, OptionalDouble.empty());
  }

  /** Returns some columns of a row whose lse is known. That stands for its max, with a sum of 1. */
  public static RowSoftmax partOf(double[] scores, double sink, double lse) {
    return new RowSoftmax(scores, sink, OptionalDouble.of(lse));
  }

  /** Returns a probability for each score. The array is this object's own. */
  public double[] probabilities() {
    return probabilities;
  }

  /** Returns what the scores leave to the sink. */
  public double sinkProbability() {
    return sinkProbability;
  }

  /** Returns whether all scores are hidden. Their probabilities are then 0. */
  public boolean isEmpty() {
    return isEmpty;
  }

  /** Returns {@code row_max}: the largest score, or the sink if that is larger. */
  public double max() {
    return max;
  }

  /** Returns {@code row_sum}: the sum of e^(x - max) over the scores and the sink. */
  public double sum() {
    return sum;
  }

  /** Returns the logarithm of the sum of e^x over the scores and the sink. */
  public double lse() {
    return max + Math.log(sum);
  }

  /** Returns the sum of each probability times the row of values that has its number. */
  public VectorSum times(Rows values) {
    return VectorSum.of(values, KeyRange.all(probabilities.length), n -> probabilities[n]);
  }

  /** e^(x - max), also where that would subtract one infinity from another. */
  private double weight(double x) {
    if (x == HIDDEN) {
      return 0;
    }
    return x == max ? 1 : Math.exp(x - max);
  }
}
