package org.flashattn.samples.examples.generate;

import java.util.SplittableRandom;

/** What follows from a model's scores for the next token. */
final class Logits {
  private Logits() {}

  /** Draws from softmax(logits / temperature), or takes the likeliest token at temperature 0. */
  static int choose(float[] logits, double temperature, SplittableRandom random) {
    int best = likeliest(logits);
    if (temperature == 0) {
      return best;
    }
    double left = random.nextDouble() * sumOfWeights(logits, logits[best], temperature);
    for (int token = 0; token < logits.length; token++) {
      left -= Math.exp((logits[token] - logits[best]) / temperature);
      if (left < 0) {
        return token;
      }
    }
    return best;
  }

  static double logProbability(float[] logits, int token) {
    float largest = logits[likeliest(logits)];
    return logits[token] - largest - Math.log(sumOfWeights(logits, largest, 1));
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

  private static double sumOfWeights(float[] logits, float largest, double temperature) {
    double sum = 0;
    for (float logit : logits) {
      sum += Math.exp((logit - largest) / temperature);
    }
    return sum;
  }
}
