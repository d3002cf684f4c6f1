package org.flashattn.samples.layer;

import org.flashattn.DataType;

/**
 * The sizes of a call of latent attention, with DeepSeek's head sizes.
 *
 * @param batch the number of sequences
 * @param length the keys in each
 * @param heads the number of query heads, which share one key head
 * @param queries the queries in each sequence
 */
public record LatentShape(int batch, int length, int heads, int queries) {
  /** The channels of a key. */
  public static final int HEAD_SIZE = 576;

  /** How many of those are also its value. */
  public static final int VALUE_SIZE = 512;

  /** Returns the sizes in short, such as {@code b128 s4096 h16 q1}. */
  public String sizes() {
    return "b" + batch + " s" + length + " h" + heads + " q" + queries;
  }

  /** Counts the multiplications and additions if each query sees so many keys. */
  public double flops(int keys) {
    return 2.0 * batch * queries * heads * keys * (HEAD_SIZE + VALUE_SIZE);
  }

  /** Counts the bytes of all keys. */
  public long cacheBytes(DataType type) {
    return Codes.elements(type, HEAD_SIZE) * batch * length * type.bits() / Byte.SIZE;
  }
}
