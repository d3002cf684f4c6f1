package org.flashattn.samples.examples;

import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * The tables of the usual rotary embedding, each [positions, pairs of channels].
 *
 * @param cos the cosine of each angle
 * @param sin its sine
 */
public record RotaryTables(Tensor cos, Tensor sin) {
  /** Returns how far a pair of channels turns at a position. */
  public static double angle(int position, int pair, int pairs) {
    return position * Math.pow(10_000, -(double) pair / pairs);
  }

  static RotaryTables of(DeviceStream stream, int positions, int pairs) {
    float[] cos = new float[positions * pairs];
    float[] sin = new float[positions * pairs];
    for (int i = 0; i < cos.length; i++) {
      double angle = angle(i / pairs, i % pairs, pairs);
      cos[i] = (float) Math.cos(angle);
      sin[i] = (float) Math.sin(angle);
    }
    return new RotaryTables(
        stream.tensor(DataType.FP32, positions, pairs).copyFrom(cos),
        stream.tensor(DataType.FP32, positions, pairs).copyFrom(sin));
  }
}
