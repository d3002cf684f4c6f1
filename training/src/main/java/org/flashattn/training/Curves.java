package org.flashattn.training;

import java.io.PrintStream;
import java.util.Locale;
import org.flashattn.pytorch.FlashTorch;

/** The losses of two trainings that differ only in their attention. */
final class Curves {
  /** Twenty times as far as the curve moves when PyTorch attends in fp64 instead of fp32. */
  static final double TOLERANCE = 1e-5;

  private static final long SEED = 1;
  private static final int ROWS = 10;

  private final double[] pytorch;
  private final double[] flashattn;
  private final long calls;

  Curves(int steps) {
    pytorch = Training.run(steps, SEED);
    try (FlashTorch flash = FlashTorch.install()) {
      flashattn = Training.run(steps, SEED);
      calls = flash.calls();
    }
  }

  /** How many calls flashattn took. */
  long calls() {
    return calls;
  }

  /** The largest difference at any step, which is NaN if a loss is. */
  double gap() {
    double gap = 0;
    for (int i = 0; i < pytorch.length; i++) {
      gap = Math.max(gap, Math.abs(flashattn[i] - pytorch[i]));
    }
    return gap;
  }

  boolean agree() {
    return gap() <= TOLERANCE;
  }

  double lastLoss() {
    return flashattn[flashattn.length - 1];
  }

  void print(PrintStream out) {
    out.println("step    PyTorch  flashattn");
    int stride = Math.max(1, pytorch.length / ROWS);
    for (int i = 0; i < pytorch.length; i++) {
      if (i == 0 || (i + 1) % stride == 0) {
        out.printf(Locale.ROOT, "%4d %10.6f %10.6f%n", i + 1, pytorch[i], flashattn[i]);
      }
    }
    out.println("flashattn took " + calls + " calls");
    out.printf(Locale.ROOT, "Largest difference: %.1e (at most %.1e)%n", gap(), TOLERANCE);
  }
}
