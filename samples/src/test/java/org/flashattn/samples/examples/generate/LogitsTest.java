package org.flashattn.samples.examples.generate;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.SplittableRandom;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class LogitsTest {
  private static final int DRAWS = 20_000;

  /** The probabilities at temperature 1 are 0.2, 0.4, 0.1 and 0.3. */
  private static final float[] LOGITS = {log(2), log(4), log(1), log(3)};

  @ParameterizedTest
  @CsvSource({
    "1, 1, 2, 4, 1, 3",
    "1, 0.91, 2, 4, 1, 3",
    "1, 0.89, 2, 4, 0, 3",
    "1, 0.69, 0, 4, 0, 3",
    "1, 0.41, 0, 4, 0, 3",
    "1, 0.39, 0, 4, 0, 0",
    "0.5, 0.8, 0, 16, 0, 9", // The temperature comes first: at 1, three tokens would be kept.
    "0.001, 1, 0, 1, 0, 0"
  })
  void drawsTheKeptTokensInProportion(double temperature, double topP, int a, int b, int c, int d) {
    SplittableRandom random = new SplittableRandom(1);
    int[] counts = new int[LOGITS.length];
    for (int i = 0; i < DRAWS; i++) {
      counts[Logits.choose(LOGITS, temperature, topP, random)]++;
    }
    int[] weights = {a, b, c, d};
    for (int token = 0; token < weights.length; token++) {
      double p = (double) weights[token] / (a + b + c + d);
      double deviation = Math.sqrt(DRAWS * p * (1 - p));
      assertThat((double) counts[token]).isCloseTo(DRAWS * p, within(4 * deviation));
    }
  }

  private static float log(double x) {
    return (float) Math.log(x);
  }
}
