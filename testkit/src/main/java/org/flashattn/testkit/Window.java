package org.flashattn.testkit;

/**
 * The options that hide keys by their position alone. A causal mask is a {@code right} of 0.
 *
 * @param left how many keys before its own position a query sees
 * @param right how many keys after its own position a query sees
 * @param chunk the length of the chunks, of which a query sees only its own; 0 for no chunks
 */
public record Window(long left, long right, int chunk) {
  /** Beyond any position, and far from overflow. */
  public static final long UNLIMITED = 1L << 50;

  /** Every key. */
  public static final Window FULL = new Window(UNLIMITED, UNLIMITED, 0);

  /** The key at the query's own position, and all before it. */
  public static final Window CAUSAL = new Window(UNLIMITED, 0, 0);

  /** Takes any greater distance as {@link #UNLIMITED}. */
  public Window {
    left = Math.min(left, UNLIMITED);
    right = Math.min(right, UNLIMITED);
  }

  /** Returns which of a sequence's keys a query sees. Its position is its number plus diagonal. */
  public KeyRange keysSeenFrom(long position, int keys) {
    long first = position - left;
    long end = position + right + 1;
    if (chunk > 0) {
      long chunkStart = position - Math.floorMod(position, chunk);
      first = Math.max(first, chunkStart);
      end = Math.min(end, chunkStart + chunk);
    }
    first = Math.min(Math.max(first, 0), keys);
    return new KeyRange((int) first, (int) Math.max(first, Math.min(end, keys)));
  }
}
