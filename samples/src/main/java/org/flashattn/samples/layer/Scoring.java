package org.flashattn.samples.layer;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;

/**
 * What a layer does to its scaled products before the softmax, or to the probabilities after it.
 */
public enum Scoring {
  /** Nothing. */
  PLAIN,
  /** Bounds them to 30. */
  SOFTCAP,
  /** Subtracts the key's distance, times a slope that falls from head to head down to 1/256. */
  ALIBI,
  /** Drops a tenth of the probabilities. */
  DROPOUT;

  private static final double CAP = 30;
  private static final DropoutMask DROPS = new DropoutMask(0.1, 1, 0);

  Attention addTo(Attention attention) {
    return switch (this) {
      case PLAIN, ALIBI -> attention;
      case SOFTCAP -> attention.softcap(CAP);
      case DROPOUT -> attention.dropout(DROPS.share(), DROPS.seed(), DROPS.offset());
    };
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
      case PLAIN, DROPOUT -> product;
      case SOFTCAP -> CAP * Math.tanh(product / CAP);
      case ALIBI -> product - (double) slope(head, heads) * distance;
    };
  }

  /** Returns the factor on a probability. */
  double gain(int sequence, int head, int query, int key) {
    return this == DROPOUT ? DROPS.gain(sequence, head, query, key) : 1;
  }

  private static float slope(int head, int heads) {
    return (float) Math.pow(2, -8.0 * (head + 1) / heads);
  }
}
