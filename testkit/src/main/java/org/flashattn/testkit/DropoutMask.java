package org.flashattn.testkit;

import java.util.function.IntToDoubleFunction;

/**
 * Which probabilities dropout keeps, as docs/training.md defines it.
 *
 * @param share the chance that a probability is dropped
 * @param seed the generator's key
 * @param offset where in the generator's numbers the call starts
 */
public record DropoutMask(double share, long seed, long offset) {
  private static final int ROUNDS = 7;

  /** Returns the factor on each key's probability in a row: 0, or 1 / (1 - share) if it is kept. */
  public IntToDoubleFunction factors(int sequence, int head, int query) {
    int[] nonce = Philox.draw(ROUNDS, seed, (int) offset, (int) (offset >>> 32), sequence, head);
    long threshold = Math.min(Math.round(share * 65536), 65535);
    // Bit 3 of the query, and bits 3 and 0 of the key, choose among a draw's eight 16-bit numbers.
    // The other bits count the draws.
    int queryCount = query / 16 * 8 + query % 8;
    return key -> {
      int keyCount = key / 16 * 4 + key % 8 / 2;
      int[] draw = Philox.draw(ROUNDS, seed, queryCount, nonce[0], keyCount, nonce[1]);
      int word = draw[key / 8 % 2 * 2 + query / 8 % 2];
      int number = (word >>> (key % 2 * 16)) & 0xFFFF;
      return number < threshold ? 0 : 1 / (1 - share);
    };
  }
}
