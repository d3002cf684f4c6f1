package org.flashattn.samples.examples.generate;

import java.util.Arrays;

/**
 * How well a model predicts a text.
 *
 * @param predicted how many tokens were predicted: all but the first
 */
record Perplexity(double value, int predicted) {
  /** Bounds the memory that logits take. */
  private static final int ROWS = 64;

  /** Reads the text in windows, each from an empty cache. */
  static Perplexity of(int[] text, int window, Llama model, CachedAttention attention) {
    int predicted = text.length - 1;
    double sum = 0;
    for (int start = 0; start < predicted; start += window) {
      attention.truncate(0);
      int[] tokens = Arrays.copyOfRange(text, start, Math.min(predicted, start + window));
      float[][] states = model.forward(tokens, attention);
      for (int row = 0; row < states.length; row += ROWS) {
        float[][] logits =
            model.logits(Arrays.copyOfRange(states, row, Math.min(states.length, row + ROWS)));
        for (int i = 0; i < logits.length; i++) {
          sum += Logits.logProbability(logits[i], text[start + row + i + 1]);
        }
      }
    }
    return new Perplexity(Math.exp(-sum / predicted), predicted);
  }
}
