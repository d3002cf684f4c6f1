package org.flashattn.samples.check;

import org.flashattn.samples.examples.RotaryTables;

/** The examples' rotary embedding, in fp64. */
public final class Rotation {
  private Rotation() {}

  /** Turns each pair of neighbouring channels. */
  public static double[] interleaved(double[] x, int position) {
    return rotate(x, position, 2, 1);
  }

  /** Turns each channel of the first half with its like in the second. */
  static double[] halves(double[] x, int position) {
    return rotate(x, position, 1, x.length / 2);
  }

  private static double[] rotate(double[] x, int position, int pairStride, int partnerOffset) {
    double[] turned = new double[x.length];
    for (int pair = 0; pair < x.length / 2; pair++) {
      double angle = RotaryTables.angle(position, pair, x.length / 2);
      double cos = Math.cos(angle);
      double sin = Math.sin(angle);
      int first = pair * pairStride;
      int second = first + partnerOffset;
      turned[first] = x[first] * cos - x[second] * sin;
      turned[second] = x[second] * cos + x[first] * sin;
    }
    return turned;
  }
}
