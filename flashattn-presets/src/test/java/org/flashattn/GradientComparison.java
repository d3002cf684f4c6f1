package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.IntUnaryOperator;
import org.flashattn.ExpectedGradients.Gradient;
import org.flashattn.Workload.Input;
import org.flashattn.testkit.VectorSum;

/**
 * Holds gradients to the reference, and reports on all of them at once.
 *
 * <p>An element may be off by three roundings of the sum of its terms' magnitudes, and a gradient,
 * as a vector, by three roundings of its length. An element without terms must be 0.
 */
final class GradientComparison {
  private static final double ROUNDINGS = 3;

  private final Problem problem;
  private final ExpectedGradients reference;
  private final double roundoff;
  private final List<String> failures = new ArrayList<>();

  private GradientComparison(Workload data) {
    problem = data.problem;
    reference = data.gradients();
    roundoff = Numbers.roundoff(problem.type);
  }

  /** Checks dq, dk, dv and, if there is a fourth array, the sinks' gradient. */
  static void verify(Workload data, String context, List<float[]> gradients) {
    GradientComparison c = new GradientComparison(data);
    c.tokens("dq", gradients.get(0), c.reference.dq, data.q, data.problem::keyHeadOf);
    c.tokens("dk", gradients.get(1), c.reference.dk, data.k, head -> head);
    c.tokens("dv", gradients.get(2), c.reference.dv, data.v, head -> head);
    if (gradients.size() > 3) {
      c.sinks(gradients.get(3));
    }
    if (!c.failures.isEmpty()) {
      throw new AssertionError(context + ":\n  " + String.join("\n  ", c.failures));
    }
  }

  /** Checks dq, dk and dv. */
  static void verify(Workload data, AttentionGradients gradients) {
    verify(
        data,
        data.problem + ": " + gradients.q(),
        List.of(
            gradients.q().toFloatArray(),
            gradients.k().toFloatArray(),
            gradients.v().toFloatArray()));
  }

  private void tokens(
      String name, float[] actual, Gradient expected, Input input, IntUnaryOperator keyHeadOf) {
    Check check = new Check(name, actual, expected, problem.type, "sequence", "token", "head");
    boolean[] owned = new boolean[actual.length / input.channels];
    for (int b = 0; b < problem.batch(); b++) {
      for (int token = 0; token < input.lengths[b]; token++) {
        for (int head = 0; head < input.heads; head++) {
          int row = input.at(b, token, head) / input.channels;
          owned[row] = true;
          if (reference.solves(b, keyHeadOf.applyAsInt(head))) {
            check.row(row, b, token, head);
          } else if (b != problem.spoiled) {
            check.isWritten(row, b, token, head);
          }
        }
      }
    }
    check.finish();

    Check padding = new Check(name + "'s padding", actual, expected, problem.type, "token", "head");
    for (int row = 0; row < owned.length; row++) {
      if (!owned[row]) {
        padding.row(row, row / input.heads, row % input.heads);
      }
    }
    padding.finish();
  }

  private void sinks(float[] actual) {
    Check check = new Check("d_sinks", actual, reference.dSinks, DataType.FP32, "head");
    for (int head = 0; head < actual.length; head++) {
      check.row(head, head);
    }
    check.finish();
  }

  /** The comparison of some rows of one gradient. */
  private final class Check {
    private final String name;
    private final float[] actual;
    private final Gradient expected;
    private final int channels;
    private final double floor;
    private final double negligible;
    private final Mismatches mismatches;
    private final Squares squares = new Squares();

    Check(String name, float[] actual, Gradient expected, DataType type, String... rowAxes) {
      this.name = name;
      this.actual = actual;
      this.expected = expected;
      channels = expected.channels;
      floor = 1e-3 * expected.largestMagnitude();
      negligible = Numbers.negligible(type);
      List<String> axes = new ArrayList<>(List.of(rowAxes));
      axes.add("channel");
      mismatches = new Mismatches(name, axes.toArray(String[]::new));
    }

    void row(int row, int... place) {
      VectorSum sum = expected.rows[row];
      for (int c = 0; c < channels; c++) {
        float x = actual[row * channels + c];
        double value = sum == null ? 0 : sum.value()[c];
        double magnitude = sum == null ? 0 : sum.magnitude()[c];
        double bound = sum == null ? 0 : roundoff * (ROUNDINGS * magnitude + floor) + negligible;
        if (Mismatches.isOff(x, value, bound)) {
          mismatches.add(x, value, bound, withChannel(place, c));
        }
        squares.add(x - value, value, magnitude);
      }
    }

    void isWritten(int row, int... place) {
      for (int c = 0; c < channels; c++) {
        float x = actual[row * channels + c];
        if (x == Placed.POISON || !Float.isFinite(x)) {
          mismatches.addNonNumber(x, withChannel(place, c));
        }
      }
    }

    void finish() {
      mismatches
          .report()
          .or(() -> squares.report(name, ROUNDINGS * roundoff, negligible))
          .ifPresent(failures::add);
    }
  }

  private static int[] withChannel(int[] place, int channel) {
    int[] at = Arrays.copyOf(place, place.length + 1);
    at[place.length] = channel;
    return at;
  }
}
