package org.flashattn.samples.layer;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;

/** What a layer does to its scaled products before the softmax. */
public enum Scoring {
  /** Nothing. */
  PLAIN,
  /** Bounds them to 30. */
  SOFTCAP,
  /** Subtracts the key's distance, times a slope that falls from head to head down to 1/256. */
  ALIBI;

  private static final double CAP = 30;

  Attention addTo(Attention attention) {
    return this == SOFTCAP ? attention.softcap(CAP) : attention;
  }

  AttentionInputs addTo(AttentionInputs inputs, DeviceStream stream, int heads) {
    if (this != ALIBI) {
      return inputs;
    }
    float[] slopes = new float[heads];
    for (int head = 0; head < heads; head++) {
      slopes[head] = slope(head, heads);
    }
    return inputs.alibi(stream.tensor(DataType.FP32, heads).copyFrom(slopes));
  }

  double score(double product, int distance, int head, int heads) {
    return switch (this) {
      case PLAIN -> product;
      case SOFTCAP -> CAP * Math.tanh(product / CAP);
      case ALIBI -> product - (double) slope(head, heads) * distance;
    };
  }

  private static float slope(int head, int heads) {
    return (float) Math.pow(2, -8.0 * (head + 1) / heads);
  }
}
