package org.flashattn.samples.layer;

import org.flashattn.Attention;

/**
 * Which keys a query of a self-attention layer sees.
 *
 * @param causal whether later keys are hidden
 * @param window how many keys a causal query sees at most, its own included
 */
public record Mask(boolean causal, int window) {
  private static final int UNLIMITED = Integer.MAX_VALUE;

  /** Every key. */
  public static final Mask FULL = new Mask(false, UNLIMITED);

  /** The query's own key and all before it. */
  public static final Mask CAUSAL = new Mask(true, UNLIMITED);

  /** Returns the causal mask that keeps the newest {@code keys} keys. */
  public static Mask sliding(int keys) {
    return new Mask(true, keys);
  }

  Attention attention() {
    Attention attention = causal ? Attention.causal() : Attention.full();
    return window == UNLIMITED ? attention : attention.windowLeft(window - 1L);
  }

  int firstKey(int query) {
    return Math.max(0, query - window + 1);
  }

  int endKey(int query, int length) {
    return causal ? query + 1 : length;
  }

  /** Counts the scores of a sequence. By convention, a causal triangle is half of the square. */
  double scores(double length) {
    if (window < length) {
      return length * window - window * (window - 1.0) / 2;
    }
    return length * length / (causal ? 2 : 1);
  }
}
