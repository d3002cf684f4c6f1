package org.flashattn.samples.examples.generate;

import java.util.Arrays;
import java.util.SplittableRandom;

/** What follows from a model's scores for the next token. */
final class Logits {
  private Logits() {}

  /**
   * Draws from softmax(logits / temperature), cut to the likeliest tokens whose probabilities reach
   * {@code topP}. At temperature 0, takes the likeliest token.
   */
  static int choose(float[] logits, double temperature, double topP, SplittableRandom random) {
    int best = likeliest(logits);
    if (temperature == 0) {
      return best;
    }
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
    float largest = logits[likeliest(logits)];
    return logits[token] - largest - Math.log(Arrays.stream(weights(logits, largest, 1)).sum());
  }

  private static int likeliest(float[] logits) {
    int best = 0;
    for (int token = 0; token < logits.length; token++) {
      if (!Float.isFinite(logits[token])) {
        throw new IllegalStateException(
            "the model gave token " + token + " the logit " + logits[token]);
      }
      if (logits[token] > logits[best]) {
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
