package org.flashattn.testkit;

/** The counter-based random number generator Philox4x32. */
final class Philox {
  private Philox() {}

  /** Returns four random words for the four words of a counter. */
  static int[] draw(int rounds, long key, int... counter) {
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
}
