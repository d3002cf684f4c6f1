package org.flashattn;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.SplittableRandom;

/** The mla656 format, worked out apart from the library's own code. */
final class Mla656 {
  static final int LATENT = 512;
  static final int CHANNELS = 576;
  static final int BYTES = 656;

  /** The channels that share a scale. */
  static final int GROUP = 128;

  static final int GROUPS = LATENT / GROUP;

  private static final int ROTARY_AT = LATENT + Float.BYTES * GROUPS;

  private Mla656() {}

  /**
   * Packs tokens with uneven scales, and replaces each number of {@code data} with the one that its
   * code stands for. A token of NaN has NaN for its scales too.
   */
  static byte[] encode(float[] data, SplittableRandom random) {
    byte[] tokens = new byte[data.length / CHANNELS * BYTES];
    ByteBuffer bytes = Placed.littleEndian(tokens);
    for (int at = 0; at < data.length; at += CHANNELS) {
      float[] scales = new float[GROUPS];
      for (int group = 0; group < GROUPS; group++) {
        scales[group] = encodeGroup(data, at + group * GROUP, bytes, random);
      }
      for (float scale : scales) {
        bytes.putFloat(scale);
      }
      for (int i = at + LATENT; i < at + CHANNELS; i++) {
        data[i] = Numbers.round(data[i], BF16);
        bytes.putShort((short) (Float.floatToIntBits(data[i]) >> Short.SIZE));
      }
    }
    return tokens;
  }

  /** The value of each channel before it is scaled. */
  static float[] stored(byte[] bytes) {
    ByteBuffer tokens = Placed.littleEndian(bytes);
    float[] stored = new float[bytes.length / BYTES * CHANNELS];
    for (int from = 0, to = 0; from < bytes.length; from += BYTES, to += CHANNELS) {
      float[] latent = Numbers.decode(Arrays.copyOfRange(bytes, from, from + LATENT), E4M3);
      System.arraycopy(latent, 0, stored, to, LATENT);
      for (int c = 0; c < CHANNELS - LATENT; c++) {
        int bits = tokens.getShort(from + ROTARY_AT + Short.BYTES * c);
        stored[to + LATENT + c] = Float.intBitsToFloat(bits << Short.SIZE);
      }
    }
    return stored;
  }

  static float scale(byte[] bytes, int token, int group) {
    return Placed.littleEndian(bytes).getFloat(token * BYTES + LATENT + Float.BYTES * group);
  }

  private static float encodeGroup(
      float[] data, int first, ByteBuffer codes, SplittableRandom random) {
    float largest = Float.MIN_NORMAL;
    for (int i = first; i < first + GROUP; i++) {
      largest = Math.max(largest, Math.abs(data[i]));
    }
    float scale = largest / Numbers.highest(E4M3) * (float) random.nextDouble(1, 4);
    for (int i = first; i < first + GROUP; i++) {
      float stored = Numbers.round(data[i] / scale, E4M3);
      codes.put((byte) Numbers.encode(stored, E4M3));
      data[i] = stored * scale;
    }
    return scale;
  }
}
