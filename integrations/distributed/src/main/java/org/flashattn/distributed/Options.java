package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.Set;
import org.flashattn.Attention;

/**
 * The options of an {@link Attention} that is fit to be sharded.
 *
 * <p>They are read from its text, which lists all that are set. So an option that the library gains
 * later is refused.
 *
 * @param left how many keys before its own position a query sees
 * @param right how many after it
 */
record Options(Attention attention, long left, long right) {
  /** Beyond any sequence, and far from overflow. */
  static final long UNLIMITED = 1L << 50;

  /** Those that give the same for a part of the keys, wherever it starts. */
  private static final Set<String> EVERYWHERE =
      Set.of("scale", "softcap", "window_left", "window_right", "deterministic");

  /**
   * Reads the options, or refuses one by name.
   *
   * @param form what messages call the algorithm
   * @param further the options that it applies beyond those that all do
   */
  static Options of(Attention attention, String form, String... further) {
    String[] words = requireNonNull(attention, "attention is null").toString().split(", ", -1);
    long left = UNLIMITED;
    long right = words[0].equals("causal") ? 0 : UNLIMITED;
    for (int i = 1; i < words.length; i++) {
      String[] pair = words[i].split("=", 2);
      String name = pair[0];
      Checks.require(
          EVERYWHERE.contains(name) || Set.of(further).contains(name),
          "%s does not take %s, which attention (%s) sets",
          form,
          name,
          attention);
      if (name.equals("window_left")) {
        left = Math.min(left, Long.parseLong(pair[1]));
      } else if (name.equals("window_right")) {
        right = Math.min(right, Long.parseLong(pair[1]));
      }
    }
    return new Options(attention, left, right);
  }
}
