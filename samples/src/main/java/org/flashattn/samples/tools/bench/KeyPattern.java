package org.flashattn.samples.tools.bench;

import java.util.List;
import java.util.Optional;
import java.util.stream.IntStream;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Window;

/**
 * Which keys each query sees.
 *
 * @param sequences the size of the batch, or 1 if its sequences are alike
 * @param queries the length of a sequence, or 1 if its queries are alike
 * @param keys the length of a sequence
 * @param rule gives a query's keys
 */
record KeyPattern(int sequences, int queries, int keys, Rule rule) {
  interface Rule {
    /** The ranges do not overlap. */
    List<KeyRange> keysOf(int sequence, int query);
  }

  /** A shape's causal mask or window. A ragged batch's sequences become the documents of one. */
  static KeyPattern of(Shape shape) {
    int documents = shape.isRagged() ? shape.batch() : 1;
    KeyRange[] seen = new KeyRange[shape.start(documents)];
    for (int b = 0, at = 0; b < documents; b++) {
      int start = at;
      int length = shape.lengths().get(b);
      for (int query = 0; query < length; query++) {
        KeyRange own = shape.window().keysSeenFrom(query, length);
        seen[at++] = new KeyRange(start + own.first(), start + own.end());
      }
    }
    return new KeyPattern(1, seen.length, seen.length, (b, query) -> List.of(seen[query]));
  }

  /** Takes a pattern that no option states. Only a full, dense shape has one. */
  static Optional<KeyPattern> take(Words words, Shape shape, boolean inOneRange) {
    if (shape.isCausal() || shape.isRagged()) {
      return Optional.empty();
    }
    int length = shape.length();
    return words
        .find("kept(" + Words.LIST + ")")
        .map(word -> padding(Words.list(word.group(1), shape.batch()), length))
        .or(() -> words.find("prefix(\\d+)").map(word -> prefix(word.group(1), length)))
        .or(() -> inOneRange ? Optional.empty() : neighbourhood(words, length));
  }

  private static KeyPattern padding(List<Integer> kept, int length) {
    return new KeyPattern(kept.size(), 1, length, (b, query) -> first(kept.get(b), length));
  }

  private static KeyPattern prefix(String number, int length) {
    int prefix = Integer.parseInt(number);
    return new KeyPattern(
        1, length, length, (b, query) -> first(Math.max(prefix, query + 1), length));
  }

  private static List<KeyRange> first(int keys, int length) {
    return List.of(KeyRange.all(Math.min(keys, length)));
  }

  /** The tokens are an image's, line by line. Each sees the square around it. */
  private static Optional<KeyPattern> neighbourhood(Words words, int length) {
    int width = words.optionalNumber("grid");
    if (width == 0) {
      return Optional.empty();
    }
    if (length % width != 0) {
      throw new IllegalArgumentException("its grid has a partial line; expected whole ones");
    }
    int reach = words.number("reach");
    Window square = new Window(reach, reach, 0);
    Rule rule =
        (b, query) -> {
          KeyRange lines = square.keysSeenFrom(query / width, length / width);
          KeyRange columns = square.keysSeenFrom(query % width, width);
          return IntStream.range(lines.first(), lines.end())
              .mapToObj(y -> new KeyRange(y * width + columns.first(), y * width + columns.end()))
              .toList();
        };
    return Optional.of(new KeyPattern(1, length, length, rule));
  }

  /** Counts the rows of the table that states it. */
  int rows() {
    return sequences * queries;
  }

  List<KeyRange> row(int row) {
    return rule.keysOf(row / queries, row % queries);
  }

  double visibleShare() {
    return IntStream.range(0, rows())
            .mapToDouble(row -> row(row).stream().mapToInt(KeyRange::size).sum())
            .sum()
        / rows()
        / keys;
  }
}
