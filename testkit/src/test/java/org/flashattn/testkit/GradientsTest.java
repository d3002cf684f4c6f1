package org.flashattn.testkit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.junit.jupiter.api.Test;

/** Holds the gradients of a row with every option to finite differences of its forward pass. */
class GradientsTest {
  private static final int KEYS = 12;
  private static final int HEAD_SIZE = 4;
  private static final int VALUE_SIZE = 3;
  private static final KeyRange SEEN = new KeyRange(2, KEYS);
  private static final double D_LSE = 0.7;
  private static final double STEP = 1e-5;

  private final SplittableRandom random = new SplittableRandom(1);
  private final double[] q = draw(1, HEAD_SIZE)[0];
  private final double[][] k = draw(KEYS, HEAD_SIZE);
  private final double[][] v = draw(KEYS, VALUE_SIZE);
  private final double[] sink = {0.3};
  private final double[] dOut = draw(1, VALUE_SIZE)[0];
  private final Rows values = Rows.computed(VALUE_SIZE, key -> v[key]);

  @Test
  void ofTheQuery() {
    assertIsGradientOf(q, gradients().dq());
  }

  @Test
  void ofTheKeysAndValues() {
    for (int key = SEEN.first(); key < SEEN.end(); key++) {
      VectorSum dk = new VectorSum(HEAD_SIZE);
      gradients().addDk(key, dk);
      assertIsGradientOf(k[key], dk);
      VectorSum dv = new VectorSum(VALUE_SIZE);
      gradients().addDv(key, dv);
      assertIsGradientOf(v[key], dv);
    }
  }

  @Test
  void ofTheSink() {
    VectorSum dSink = new VectorSum(1);
    gradients().addDSink(dSink);
    assertIsGradientOf(sink, dSink);
  }

  private AttentionRow row() {
    return new Query(q, Rows.computed(HEAD_SIZE, key -> k[key]), SEEN)
        .scale(-0.8)
        .softcap(1.5)
        .alibi(0.1, 7)
        .bias(Math::sin)
        .mask(key -> key != 5)
        .sink(sink[0])
        .dropout(new DropoutMask(0.4, 1, 2), 0, 1, 7)
        .attend();
  }

  private RowGradients gradients() {
    return row().backward(values, row().output(values).value(), dOut, D_LSE);
  }

  private double loss() {
    return Vectors.dot(dOut, row().output(values).value()) + D_LSE * row().softmax().lse();
  }

  private void assertIsGradientOf(double[] input, VectorSum gradient) {
    for (int c = 0; c < input.length; c++) {
      double original = input[c];
      input[c] = original + STEP;
      double above = loss();
      input[c] = original - STEP;
      double below = loss();
      input[c] = original;
      assertThat(gradient.value()[c]).isCloseTo((above - below) / (2 * STEP), within(1e-9));
      assertThat(gradient.magnitude()[c]).isGreaterThanOrEqualTo(Math.abs(gradient.value()[c]));
    }
  }

  private double[][] draw(int rows, int channels) {
    double[][] numbers = new double[rows][];
    Arrays.setAll(numbers, row -> random.doubles(channels, -2, 2).toArray());
    return numbers;
  }
}
