package org.flashattn;

/**
 * The description of the lists of keys that queries are limited to.
 *
 * @param entries in each list; those that its sequence has no keys for are negative
 */
record Indices(int entries, Pattern pattern, Arrangement arrangement) {
  /** The entries that a GPU kernel takes at a time. */
  static final int STEP = 64;

  /** Where the keys are in a list. They are always in random order. */
  enum Pattern {
    /** From the first entry on. */
    FULL,
    /** At two entries in three, by chance. */
    SCATTERED,
    /** Only in every third step. Which of the three changes from one list to the next. */
    GAPS,
    /** As {@link #FULL}, but every fourth list is empty, from the second on. */
    SOME_EMPTY,
    /** In just one entry. */
    SINGLE,
    /** In every entry, each drawn anew, so that some keys come more than once. */
    REPEATED
  }

  static Indices of(int entries, Pattern pattern) {
    return new Indices(entries, pattern, Arrangement.PACKED);
  }

  Indices arranged(Arrangement arrangement) {
    return new Indices(entries, pattern, arrangement);
  }

  @Override
  public String toString() {
    return "%s indices %s %s".formatted(entries, pattern, arrangement);
  }
}
