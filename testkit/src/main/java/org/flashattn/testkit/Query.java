package org.flashattn.testkit;

import java.util.Arrays;
import java.util.function.Function;
import java.util.function.IntPredicate;
import java.util.function.IntToDoubleFunction;
import java.util.function.IntUnaryOperator;

/**
 * One head of one query, with the options that make its scores. Each setter returns this object.
 *
 * <pre>
 * x[j]  = scale * (q . k[j])
 * x[j]  = softcap * tanh(x[j] / softcap)
 * x[j] += bias[j] - slope * |position - position of j|
 * </pre>
 */
public final class Query {
  final double[] q;
  final Rows keys;
  final KeyRange range;
  private double scale;

  /** 0 for none. */
  private double softcap;

  private double slope;
  private long position;
  private IntUnaryOperator keyPosition = key -> key;
  private double sink = Double.NEGATIVE_INFINITY;
  private IntToDoubleFunction bias = key -> 0;
  private IntPredicate mask = key -> true;
  private IntToDoubleFunction dropout = key -> 1;

  /** Sees the keys in a range, such as {@link Window#keysSeenFrom} gives, and reads no others. */
  public Query(double[] q, Rows keys, KeyRange range) {
    this.q = q;
    this.keys = keys;
    this.range = range;
    scale = 1 / Math.sqrt(q.length);
  }

  /** Sets the factor on the products, which by default is 1 over the root of the head size. */
  public Query scale(double scale) {
    this.scale = scale;
    return this;
  }

  /** Bounds the scaled products, unless the bound is 0. */
  public Query softcap(double softcap) {
    this.softcap = softcap;
    return this;
  }

  /** Subtracts each key's distance from the query's position, times the head's slope. */
  public Query alibi(double slope, long position) {
    this.slope = slope;
    this.position = position;
    return this;
  }

  /** Lets keys stand elsewhere than at their numbers, as in a {@link DraftTree}, for ALiBi. */
  public Query keyPositions(IntUnaryOperator keyPosition) {
    this.keyPosition = keyPosition;
    return this;
  }

  /** Adds a term for each key. Negative infinity hides the key. */
  public Query bias(IntToDoubleFunction bias) {
    this.bias = bias;
    return this;
  }

  /** Hides the keys that fail a test, as masks, blocks and indices do. Further masks hide more. */
  public Query mask(IntPredicate isVisible) {
    mask = mask.and(isVisible);
    return this;
  }

  /** Adds a score that takes part in the softmax and has no value. */
  public Query sink(double sink) {
    this.sink = sink;
    return this;
  }

  /** Drops what the mask drops for this sequence, head and query. */
  public Query dropout(DropoutMask mask, int sequence, int head, int query) {
    dropout = mask.factors(sequence, head, query);
    return this;
  }

  /** Returns the softmax of the scores. Hidden keys are not read, and so may hold NaN. */
  public AttentionRow attend() {
    return attend(scores -> RowSoftmax.of(scores, sink));
  }

  /**
   * Returns the range's part of a longer row, whose lse is known. One key's gradients need its
   * probability in every row, and this gives that without the time for all of their other keys.
   */
  public AttentionRow attendGiven(double lse) {
    return attend(scores -> RowSoftmax.partOf(scores, sink, lse));
  }

  private AttentionRow attend(Function<double[], RowSoftmax> softmax) {
    double[] derivatives = new double[range.size()];
    double[] scores = scores(derivatives);
    return new AttentionRow(this, softmax.apply(scores), derivatives, dropoutFactors());
  }

  /** Also writes each score's derivative by the product of the query and its key. */
  private double[] scores(double[] derivatives) {
    double[] scores = new double[range.size()];
    double[] k = new double[keys.channels()];
    for (int n = 0; n < scores.length; n++) {
      int key = range.first() + n;
      double term = mask.test(key) ? bias.applyAsDouble(key) : Double.NEGATIVE_INFINITY;
      if (term == Double.NEGATIVE_INFINITY) {
        scores[n] = term;
        continue;
      }
      double x = scale * Vectors.dot(q, keys.read(key, k));
      derivatives[n] = scale;
      if (softcap != 0) {
        double tanh = Math.tanh(x / softcap);
        x = softcap * tanh;
        derivatives[n] *= 1 - tanh * tanh;
      }
      scores[n] = x + term - slope * Math.abs((double) position - keyPosition.applyAsInt(key));
    }
    return scores;
  }

  private double[] dropoutFactors() {
    double[] factors = new double[range.size()];
    Arrays.setAll(factors, n -> dropout.applyAsDouble(range.first() + n));
    return factors;
  }
}
