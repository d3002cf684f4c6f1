package org.flashattn.samples.latent;

import static org.flashattn.DataType.FP32;
import static org.flashattn.samples.latent.Matrices.PLAIN;
import static org.flashattn.samples.latent.Matrices.ROTARY;
import static org.flashattn.samples.latent.Matrices.times;

import java.nio.FloatBuffer;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** The layer as it is trained: each head gets its own keys of 192 channels and values of 128. */
final class OrdinaryForm {
  private OrdinaryForm() {}

  /** Returns the output, [tokens, heads, 128], in fp32, so that it can serve as the yardstick. */
  static float[] attend(DeviceStream stream, Matrices layer) {
    int rows = layer.tokens * layer.heads;
    FloatBuffer queries = FloatBuffer.allocate(rows * (PLAIN + ROTARY));
    FloatBuffer keys = FloatBuffer.allocate(rows * (PLAIN + ROTARY));
    FloatBuffer values = FloatBuffer.allocate(rows * PLAIN);
    for (int token = 0; token < layer.tokens; token++) {
      float[] rotaryKey = rotated(layer.rotaryKeys[token], token);
      for (int head = 0; head < layer.heads; head++) {
        queries.put(layer.plainQueries[token][head]);
        queries.put(rotated(layer.rotaryQueries[token][head], token));
        keys.put(times(layer.keyUp[head], layer.compressed[token])).put(rotaryKey);
        values.put(times(layer.valueUp[head], layer.compressed[token]));
      }
    }
    try (Tensor q = stream.tensor(FP32, 1, layer.tokens, layer.heads, PLAIN + ROTARY);
        Tensor k = stream.tensor(FP32, q.shape());
        Tensor v = stream.tensor(FP32, 1, layer.tokens, layer.heads, PLAIN)) {
      q.copyFrom(queries.array());
      k.copyFrom(keys.array());
      v.copyFrom(values.array());
      try (AttentionResult result = Attention.causal().forward(stream, q, k, v)) {
        return result.output().toFloatArray();
      }
    }
  }

  private static float[] rotated(float[] channels, int position) {
    float[] turned = new float[ROTARY];
    for (int i = 0; i < ROTARY; i += 2) {
      double angle = Matrices.angle(position, i / 2);
      turned[i] = (float) (channels[i] * Math.cos(angle) - channels[i + 1] * Math.sin(angle));
      turned[i + 1] = (float) (channels[i] * Math.sin(angle) + channels[i + 1] * Math.cos(angle));
    }
    return turned;
  }
}
