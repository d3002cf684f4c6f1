package org.flashattn.testkit;

import static org.flashattn.testkit.NumberFormat.BF16;
import static org.flashattn.testkit.NumberFormat.E4M3;
import static org.flashattn.testkit.NumberFormat.FP32;

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.util.Arrays;

/** A latent cache's format: for each token 512 e4m3 values, four fp32 scales and 64 bf16 values. */
public final class Mla656 {
  /** The channels in e4m3. */
  public static final int LATENT = 512;

  /** Those, and the rotary channels in bf16. */
  public static final int CHANNELS = 576;

  /** The size of a token. */
  public static final int BYTES = 656;

  /** The latent channels that share a scale. */
  public static final int GROUP = 128;

  /** The scales of a token. */
  public static final int GROUPS = LATENT / GROUP;

  private static final int ROTARY_AT = LATENT + Float.BYTES * GROUPS;

  private Mla656() {}

  /** Packs tokens, given each channel's value before it is scaled and each group's scale. */
  public static byte[] encode(float[] unscaled, float[] scales) {
    int tokens = unscaled.length / CHANNELS;
    ByteBuffer bytes = ByteBuffer.allocate(tokens * BYTES);
    for (int token = 0; token < tokens; token++) {
      int at = token * CHANNELS;
      bytes.put(E4M3.encode(Arrays.copyOfRange(unscaled, at, at + LATENT)));
      bytes.put(FP32.encode(Arrays.copyOfRange(scales, token * GROUPS, (token + 1) * GROUPS)));
      bytes.put(BF16.encode(Arrays.copyOfRange(unscaled, at + LATENT, at + CHANNELS)));
    }
    return bytes.array();
  }

  /** Returns what each channel of each token stands for. */
  public static float[] decode(byte[] bytes) {
    float[] values = unscaled(bytes);
    for (int token = 0; token < bytes.length / BYTES; token++) {
      float[] scales = scales(bytes, token);
      for (int c = 0; c < LATENT; c++) {
        values[token * CHANNELS + c] *= scales[c / GROUP];
      }
    }
    return values;
  }

  /** Returns the value of each channel of each token before it is scaled. */
  public static float[] unscaled(byte[] bytes) {
    FloatBuffer values = FloatBuffer.allocate(bytes.length / BYTES * CHANNELS);
    for (int at = 0; at < bytes.length; at += BYTES) {
      values.put(E4M3.decode(Arrays.copyOfRange(bytes, at, at + LATENT)));
      values.put(BF16.decode(Arrays.copyOfRange(bytes, at + ROTARY_AT, at + BYTES)));
    }
    return values.array();
  }

  /** Returns the scale of each of a token's groups. */
  public static float[] scales(byte[] bytes, int token) {
    int at = token * BYTES;
    return FP32.decode(Arrays.copyOfRange(bytes, at + LATENT, at + ROTARY_AT));
  }
}
