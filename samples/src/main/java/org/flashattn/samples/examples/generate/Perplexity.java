package org.flashattn.samples.examples.generate;

import java.util.Arrays;

/**
 * How well a model predicts a text.
 *
 * @param predicted how many tokens were predicted: all but the first
 */
record Perplexity(double value, int predicted) {
  /** Reads the text in windows, each from an empty cache. */
  static Perplexity of(int[] text, int window, Llama model, CachedAttention attention) {
    int predicted = text.length - 1;
    float[][] room = new float[Llama.MAX_LOGITS][model.config().vocabulary()];
    double sum = 0;
    for (int start = 0; start < predicted; start += window) {
      attention.truncate(0);
      int end = Math.min(predicted, start + window);
      for (int first = start; first < end; first += SelfAttention.MAX_TOKENS) {
        int count = Math.min(SelfAttention.MAX_TOKENS, end - first);
        model.forward(Arrays.copyOfRange(text, first, first + count), attention);
        for (int row = 0; row < count; row += room.length) {
          float[][] logits = Arrays.copyOf(room, Math.min(room.length, count - row));
          model.logits(row, logits);
          for (int i = 0; i < logits.length; i++) {
            sum += Logits.logProbability(logits[i], text[first + row + i + 1]);
          }
        }
      }
    }
    return new Perplexity(Math.exp(-sum / predicted), predicted);
  }
}
