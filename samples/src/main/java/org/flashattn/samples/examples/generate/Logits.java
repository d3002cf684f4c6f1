package org.flashattn.samples.examples.generate;

import java.util.Arrays;
import java.util.SplittableRandom;

/** What follows from a model's scores for the next token. */
final class Logits {
  private Logits() {}

  /**
   * Draws from softmax(logits / temperature), cut to the likeliest tokens whose probabilities reach
   * {@code topP}. The temperature is above 0.
   */
  static int choose(float[] logits, double temperature, double topP, SplittableRandom random) {
    int best = require(likeliest(logits));
    double[] weights = weights(logits, logits[best], temperature);
    if (topP < 1) {
      double least = leastKept(weights, topP);
      Arrays.setAll(weights, token -> weights[token] < least ? 0 : weights[token]);
    }
    double left = random.nextDouble() * Arrays.stream(weights).sum();
    for (int token = 0; token < weights.length; token++) {
      left -= weights[token];
      if (left < 0) {
        return token;
      }
    }
    return best;
  }

  static double logProbability(float[] logits, int token) {
    float largest = logits[require(likeliest(logits))];
    return logits[token] - largest - Math.log(Arrays.stream(weights(logits, largest, 1)).sum());
  }

  /** Refuses what {@link #likeliest} gives for logits that are not all finite. */
  static int require(int token) {
    if (token < 0) {
      throw new IllegalStateException("the model gave a logit that is NaN or infinite");
    }
    return token;
  }

  /** Returns the first token with the greatest logit, or -1 if one is not finite. */
  static int likeliest(float[] logits) {
    int best = 0;
    float largest = logits[0];
    for (int token = 0; token < logits.length; token++) {
      if (!Float.isFinite(logits[token])) {
        return -1;
      }
      if (logits[token] > largest) {
        largest = logits[token];
        best = token;
      }
    }
    return best;
  }

  private static double[] weights(float[] logits, float largest, double temperature) {
    double[] weights = new double[logits.length];
    Arrays.setAll(weights, token -> Math.exp((logits[token] - largest) / temperature));
    return weights;
  }

  /** Returns the weight at which the largest ones reach that share of the sum. */
  private static double leastKept(double[] weights, double share) {
    double[] sorted = weights.clone();
    Arrays.sort(sorted);
    int index = sorted.length - 1;
    double missing = share * Arrays.stream(sorted).sum() - sorted[index];
    while (missing > 0 && index > 0) {
      missing -= sorted[--index];
    }
    return sorted[index];
  }
}
