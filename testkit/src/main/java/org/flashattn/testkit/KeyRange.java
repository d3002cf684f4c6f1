package org.flashattn.testkit;

/**
 * Consecutive keys of a sequence.
 *
 * @param first the first key
 * @param end the key after the last
 */
public record KeyRange(int first, int end) {
  /** Returns all of a sequence's keys. */
  public static KeyRange all(int keys) {
    return new KeyRange(0, keys);
  }

  /** Returns the number of keys. */
  public int size() {
    return end - first;
  }

  /** Returns whether a key is one of these. */
  public boolean contains(int key) {
    return first <= key && key < end;
  }
}
