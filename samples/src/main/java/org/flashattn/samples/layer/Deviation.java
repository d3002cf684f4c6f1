package org.flashattn.samples.layer;

/**
 * How far an output lies from its fp64 value: the length of the difference over that of the value.
 *
 * @param overall over all heads together
 * @param worstHead the largest for one head
 */
public record Deviation(double overall, double worstHead) {
  /** Returns the largest such ratio for any row of two packed outputs. */
  public static double worstRow(float[] actual, float[] expected, int channels) {
    double worst = 0;
    for (int row = 0; row < expected.length; row += channels) {
      double difference = 0;
      double size = 0;
      for (int i = row; i < row + channels; i++) {
        difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
        size += expected[i] * expected[i];
      }
      worst = Math.max(worst, Math.sqrt(difference / size));
    }
    return worst;
  }
}
