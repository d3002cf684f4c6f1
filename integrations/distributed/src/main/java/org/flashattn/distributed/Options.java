package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.Set;
import org.flashattn.Attention;

/**
 * The options of an {@link Attention} that is fit to be sharded.
 *
 * <p>They are read from its text, and an equal one is built again from those that are known here.
 * So an option that the library gains later is refused, even if the text should leave it out.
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
    boolean causal = words[0].equals("causal");
    Attention known = causal ? Attention.causal() : Attention.full();
    long left = UNLIMITED;
    long right = causal ? 0 : UNLIMITED;
    for (int i = 1; i < words.length; i++) {
      String[] pair = words[i].split("=", 2);
      String name = pair[0];
      Checks.require(
          EVERYWHERE.contains(name) || Set.of(further).contains(name),
          "%s does not take %s, which attention (%s) sets",
          form,
          name,
          attention);
      switch (name) {
        case "scale" -> known = known.scale(Double.parseDouble(pair[1]));
        case "softcap" -> known = known.softcap(Double.parseDouble(pair[1]));
        case "chunk" -> known = known.chunk(Integer.parseInt(pair[1]));
        case "deterministic" -> known = known.deterministic();
        case "window_left" -> {
          known = known.windowLeft(Long.parseLong(pair[1]));
          left = Math.min(left, Long.parseLong(pair[1]));
        }
        case "window_right" -> {
          known = known.windowRight(Long.parseLong(pair[1]));
          right = Math.min(right, Long.parseLong(pair[1]));
        }
        default -> throw new AssertionError(name);
      }
    }
    Checks.require(
        known.equals(attention),
        "attention (%s) has an option that %s does not know",
        attention,
        form);
    return new Options(attention, left, right);
  }
}
