package org.flashattn;

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.util.Arrays;

/** The scale and the zero point that fit a quantised type to each channel of some samples. */
final class Calibration {
  private final float[] lowest;
  private final float[] highest;
  private final float[] scales;
  private final float[] zeros;
  private long seen;
  private float largest;

  Calibration(DataType stored, Tensor samples) {
    double top = largestStored(stored);
    int channels = channels(samples);
    lowest = new float[channels];
    highest = new float[channels];
    scales = new float[channels];
    zeros = new float[channels];
    Arrays.fill(lowest, Float.POSITIVE_INFINITY);
    Arrays.fill(highest, Float.NEGATIVE_INFINITY);
    HeapCopies.read(samples, DataType.FP32, (staged, first, count) -> observe(staged, count));
    for (int channel = 0; channel < channels; channel++) {
      fit(channel, top, stored.isUnsigned());
    }
  }

  float[] scales() {
    return scales;
  }

  float[] zeros() {
    return zeros;
  }

  private static double largestStored(DataType stored) {
    return switch (stored) {
      case INT8 -> 127;
      case UINT8 -> 255;
      case UINT4X2 -> 15;
      case E4M3 -> 448;
      case E5M2 -> 57344;
      case FP32, FP16, BF16, INT32, BOOL, MLA656 ->
          throw new IllegalArgumentException(
              "stored is " + stored + "; expected INT8, UINT8, UINT4X2, E4M3 or E5M2");
    };
  }

  private static int channels(Tensor samples) {
    if (!samples.type().isFloating()) {
      throw new IllegalArgumentException("samples is " + samples + "; expected FP16, BF16 or FP32");
    }
    if (samples.rank() < 2
        || samples.elements() == 0
        || samples.size(-2) * samples.size(-1) > Tensor.MAX_ARRAY_LENGTH) {
      throw new IllegalArgumentException(
          "samples is " + samples + "; expected [..., heads, channels], with at least one token");
    }
    return (int) (samples.size(-2) * samples.size(-1));
  }

  private void observe(ByteBuffer staged, int count) {
    FloatBuffer values = staged.asFloatBuffer();
    int channel = (int) (seen % lowest.length);
    for (int i = 0; i < count; i++) {
      float value = values.get(i);
      if (!Float.isFinite(value)) {
        throw new IllegalArgumentException(
            "samples has %s at element %s; expected finite numbers".formatted(value, seen + i));
      }
      lowest[channel] = Math.min(lowest[channel], value);
      highest[channel] = Math.max(highest[channel], value);
      largest = Math.max(largest, Math.abs(value));
      channel = channel + 1 == lowest.length ? 0 : channel + 1;
    }
    seen += count;
  }

  private void fit(int channel, double top, boolean unsigned) {
    double low = lowest[channel];
    double high = highest[channel];
    double range = unsigned ? high - low : Math.max(-low, high);
    // A channel that shows no range takes one from the others, with its value in the middle.
    double lowStoredAs = 0;
    if (range == 0) {
      range = largest > 0 ? largest : 1;
      lowStoredAs = (top + 1) / 2;
    }
    scales[channel] = (float) Math.max(range / top, Float.MIN_NORMAL);
    zeros[channel] = unsigned ? (float) (lowStoredAs - low / scales[channel]) : 0;
  }
}
