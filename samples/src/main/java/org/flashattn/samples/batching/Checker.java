package org.flashattn.samples.batching;

import java.util.SplittableRandom;
import org.flashattn.samples.cli.Text;

/** Holds sampled outputs against the model's fp64 results. */
final class Checker {
  /** Four roundings to bf16. */
  private static final double TOLERANCE = 4 * 0x1p-8;

  private final SyntheticModel model;
  private final SplittableRandom random = new SplittableRandom(2);
  private int checks;
  private double largestError;
  private long nanos;

  Checker(SyntheticModel model) {
    this.model = model;
  }

  /** Checks a random layer and head of a step's row, which is the token at {@code position}. */
  void check(Step step, int row, Request request, int position) {
    long start = System.nanoTime();
    int layer = random.nextInt(model.sizes().layers());
    int head = random.nextInt(model.sizes().queryHeads());
    float[] actual = step.output(layer, row, head);
    double[] expected = model.expected(request.tokens(), position, layer, head);
    double difference = 0;
    double norm = 0;
    for (int d = 0; d < expected.length; d++) {
      difference = Math.hypot(difference, actual[d] - expected[d]);
      norm = Math.hypot(norm, expected[d]);
    }
    double error = difference / norm;
    if (Double.isNaN(error) || error > TOLERANCE) {
      throw new IllegalStateException(
          Text.format(
              "wrong result: position %d in layer %d, head %d has relative error %.1e, over %.1e",
              position, layer, head, error, TOLERANCE));
    }
    checks++;
    largestError = Math.max(largestError, error);
    nanos += System.nanoTime() - start;
  }

  /** Returns the time that the checks have taken. */
  long nanos() {
    return nanos;
  }

  String summary() {
    return Text.format("%d rows against plain fp64, largest error %.1e", checks, largestError);
  }
}
