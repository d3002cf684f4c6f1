package org.flashattn.distributed;

import java.util.Random;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.testkit.NumberFormat;
import org.flashattn.testkit.Rows;

/** A packed tensor on the heap, which every rank can upload. */
final class Numbers {
  final DataType type;
  final long[] shape;
  final float[] values;

  /** Standard normal numbers that the type holds exactly. */
  Numbers(Random random, DataType type, long... shape) {
    this.type = type;
    this.shape = shape;
    values = new float[(int) Wire.elements(shape)];
    for (int i = 0; i < values.length; i++) {
      float x = (float) random.nextGaussian();
      values[i] = type == DataType.FP32 ? x : NumberFormat.valueOf(type.name()).round(x);
    }
  }

  Tensor on(DeviceStream stream) {
    return stream.tensor(type, shape).copyFrom(values);
  }

  /** The index of a row of [B, tokens, heads, channels]. */
  int row(int sequence, int token, int head) {
    return (int) ((sequence * shape[1] + token) * shape[2] + head);
  }

  Rows head(int sequence, int head) {
    int channels = (int) shape[3];
    return Rows.of(values, channels, token -> row(sequence, token, head) * channels);
  }
}
