package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;

/** The summaries of a workload's whole blocks of keys, by their definition, in fp64. */
final class SummaryReference {
  /** Of a sum in fp32, relative to the sum of its terms' magnitudes. */
  static final double ERROR = 4e-6;

  /** With a batch of 1 if the keys are ragged. */
  final long[] shape;

  /** Packed; {@link Placed#POISON} where no whole block ends. */
  final double[] value;

  final double[] magnitude;

  /** [heads, block, channels]; null for means. */
  final float[] weights;

  private final Workload.Input k;
  private final int block;

  SummaryReference(Workload data, int block, boolean isLearned) {
    this.k = data.k;
    this.block = block;
    shape = new long[] {k.shape[0], Blocks.count(k.shape[1], block), k.heads, k.channels};
    weights = isLearned ? weights(block, k.heads * block * k.channels) : null;
    value = new double[(int) (shape[0] * shape[1] * k.heads * k.channels)];
    magnitude = new double[value.length];
    Arrays.fill(value, Placed.POISON);
    for (int b = 0; b < k.lengths.length; b++) {
      for (int n = 0; n < k.lengths[b] / block; n++) {
        for (int head = 0; head < k.heads; head++) {
          solve(b, n, head);
        }
      }
    }
  }

  /** Numbers of either sign that need all of fp32's bits. */
  static float[] weights(long seed, int count) {
    SplittableRandom random = new SplittableRandom(seed);
    float[] weights = new float[count];
    for (int i = 0; i < count; i++) {
      weights[i] = (float) random.nextDouble(-0.02, 0.04);
    }
    return weights;
  }

  /** Where a summary's first channel is. */
  int at(int sequence, int number, int head) {
    int slot = k.at(sequence, (number + 1) * block - 1, 0) / (k.heads * k.channels);
    long row = slot / k.shape[1] * shape[1] + slot % k.shape[1] / block;
    return (int) (row * k.heads + head) * k.channels;
  }

  /** Checks every element. Blocks that were whole at the old lengths must be unwritten. */
  void verify(float[] actual, int[] oldLengths, String context) {
    double[] expected = value.clone();
    for (int b = 0; b < oldLengths.length; b++) {
      for (int n = 0; n < oldLengths[b] / block; n++) {
        Arrays.fill(expected, at(b, n, 0), at(b, n, k.heads), Placed.POISON);
      }
    }
    Mismatches wrong = new Mismatches("summaries", "sequence or page", "block", "head", "channel");
    for (int i = 0; i < actual.length; i++) {
      boolean bothNaN = Double.isNaN(expected[i]) && Float.isNaN(actual[i]);
      if (!bothNaN && Mismatches.isOff(actual[i], expected[i], ERROR * magnitude[i])) {
        int row = i / k.channels / k.heads;
        int rows = (int) shape[1];
        int[] place = {row / rows, row % rows, i / k.channels % k.heads, i % k.channels};
        wrong.add(actual[i], expected[i], ERROR * magnitude[i], place);
      }
    }
    wrong.requireNone(context);
  }

  private void solve(int b, int number, int head) {
    int at = at(b, number, head);
    Arrays.fill(value, at, at + k.channels, 0);
    for (int token = 0; token < block; token++) {
      int keyAt = k.at(b, number * block + token, head);
      int weightAt = (head * block + token) * k.channels;
      for (int c = 0; c < k.channels; c++) {
        double key = k.data[keyAt + c];
        double term = weights == null ? key / block : key * weights[weightAt + c];
        value[at + c] += term;
        magnitude[at + c] += Math.abs(term);
      }
    }
  }
}
