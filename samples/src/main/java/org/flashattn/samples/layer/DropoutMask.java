package org.flashattn.samples.layer;

/** Which probabilities dropout keeps, as docs/training.md defines it. */
record DropoutMask(double share, long seed, long offset) {
  private static final int ROUNDS = 7;

  /** Returns the factor on a probability: 0 if it is dropped. */
  double gain(int sequence, int head, int query, int key) {
    int[] nonce = philox((int) offset, (int) (offset >>> 32), sequence, head);
    int[] draw = philox(query / 16 * 8 + query % 8, nonce[0], key / 16 * 4 + key % 8 / 2, nonce[1]);
    int number = (draw[key / 8 % 2 * 2 + query / 8 % 2] >>> (key % 2 * 16)) & 0xFFFF;
    return number < Math.min(Math.round(share * 65536), 65535) ? 0 : 1 / (1 - share);
  }

  private int[] philox(int... counter) {
    int[] x = counter;
    for (int round = 0; round < ROUNDS; round++) {
      long first = 0xD2511F53L * Integer.toUnsignedLong(x[0]);
      long second = 0xCD9E8D57L * Integer.toUnsignedLong(x[2]);
      int lowKey = (int) seed + round * 0x9E3779B9;
      int highKey = (int) (seed >>> 32) + round * 0xBB67AE85;
      x =
          new int[] {
            (int) (second >>> 32) ^ x[1] ^ lowKey,
            (int) second,
            (int) (first >>> 32) ^ x[3] ^ highKey,
            (int) first
          };
    }
    return x;
  }
}
