package org.flashattn;

import java.util.function.IntPredicate;

/** Which probabilities dropout keeps, worked out apart from the library's own generator. */
record DropoutMask(double share, long seed, long offset) {
  private static final int ROUNDS = 7;

  /** Philox4x32 of a counter. */
  static int[] philox(int rounds, long key, int... counter) {
    int[] x = counter.clone();
    int key0 = (int) key;
    int key1 = (int) (key >>> 32);
    for (int round = 0; round < rounds; round++) {
      long even = 0xD2511F53L * Integer.toUnsignedLong(x[0]);
      long odd = 0xCD9E8D57L * Integer.toUnsignedLong(x[2]);
      x[0] = (int) (odd >>> 32) ^ x[1] ^ key0;
      x[1] = (int) odd;
      x[2] = (int) (even >>> 32) ^ x[3] ^ key1;
      x[3] = (int) even;
      key0 += 0x9E3779B9;
      key1 += 0xBB67AE85;
    }
    return x;
  }

  /** The keys that one query's one head keeps. */
  IntPredicate row(int sequence, int head, int query) {
    int[] nonce = philox(ROUNDS, seed, (int) offset, (int) (offset >>> 32), sequence, head);
    long threshold = Math.min(Math.round(share * 65536), 65535);
    // Bit 3 of the query, and bits 3 and 0 of the key, choose among a draw's eight numbers. The
    // other bits count the draws.
    int queryCount = ((query >> 4) << 3) | (query & 7);
    return key -> {
      int keyCount = ((key >> 4) << 2) | ((key >> 1) & 3);
      int[] draw = philox(ROUNDS, seed, queryCount, nonce[0], keyCount, nonce[1]);
      int word = draw[((key >> 2) & 2) | ((query >> 3) & 1)];
      return ((word >>> (16 * (key & 1))) & 0xFFFF) >= threshold;
    };
  }
}
