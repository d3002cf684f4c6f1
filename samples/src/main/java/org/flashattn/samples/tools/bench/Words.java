package org.flashattn.samples.tools.bench;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.regex.MatchResult;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.Window;

/** A row's words. Each is taken once, so that one that nothing understands is noticed. */
final class Words {
  /** The pattern of what {@link #list} reads. */
  static final String LIST = "[1-9][\\dxto,]*";

  private static final Pattern ITEM = Pattern.compile("([1-9]\\d*)(?:to(\\d+))?(?:x([1-9]\\d*))?");

  /** A prime, whose multiples scatter numbers over a range. */
  private static final long SCATTER = 7919;

  private final List<String> left;

  Words(String text) {
    left = new ArrayList<>(List.of(text.strip().split(" +")));
  }

  /** Takes the first word that matches, if there is one. */
  Optional<MatchResult> find(String pattern) {
    Pattern compiled = Pattern.compile(pattern);
    for (String word : left) {
      Matcher matcher = compiled.matcher(word);
      if (matcher.matches()) {
        left.remove(word);
        return Optional.of(matcher);
      }
    }
    return Optional.empty();
  }

  MatchResult take(String pattern) {
    return find(pattern)
        .orElseThrow(
            () -> new IllegalArgumentException("it lacks a word of the form '" + pattern + "'"));
  }

  boolean has(String word) {
    return find(word).isPresent();
  }

  /** Takes a word such as {@code d128}, or {@code h32/8} for the pattern {@code h#/#}. */
  int[] numbers(String pattern) {
    MatchResult word = take(pattern.replace("#", "([1-9]\\d*)"));
    return IntStream.rangeClosed(1, word.groupCount())
        .map(i -> Integer.parseInt(word.group(i)))
        .toArray();
  }

  int number(String prefix) {
    return numbers(prefix + "#")[0];
  }

  /** Returns 0 if there is no such word. */
  int optionalNumber(String prefix) {
    return find(prefix + "([1-9]\\d*)").map(word -> Integer.parseInt(word.group(1))).orElse(0);
  }

  /** Takes the name of a type, if it is not bf16. */
  DataType type() {
    return find("fp32|fp16|bf16|e4m3|uint8|uint4|mla656")
        .map(word -> word.group().replace("uint4", "uint4x2").toUpperCase(Locale.ROOT))
        .map(DataType::valueOf)
        .orElse(DataType.BF16);
  }

  /** Takes the type of the queries over a cache. Only a quantised one leaves a choice. */
  DataType queryType(DataType cache) {
    if (cache.bits() >= Short.SIZE) {
      return cache;
    }
    return has("fp16") ? DataType.FP16 : DataType.BF16;
  }

  /**
   * Reads a number for each sequence: one for all, or items between commas. An item is {@code N},
   * {@code NxCOUNT}, or {@code LOWtoHIGHxCOUNT} for numbers that are scattered over that range.
   */
  static List<Integer> list(String text, int sequences) {
    if (text.matches("\\d+")) {
      return Collections.nCopies(sequences, Integer.valueOf(text));
    }
    List<Integer> numbers = new ArrayList<>();
    for (String item : text.split(",", -1)) {
      Matcher parts = ITEM.matcher(item);
      if (!parts.matches()) {
        throw new IllegalArgumentException(
            "it has '" + item + "' in a list; expected N, NxCOUNT or LOWtoHIGHxCOUNT");
      }
      int low = Integer.parseInt(parts.group(1));
      int high = parts.group(2) == null ? low : Math.max(low, Integer.parseInt(parts.group(2)));
      IntStream.range(0, parts.group(3) == null ? 1 : Integer.parseInt(parts.group(3)))
          .forEach(i -> numbers.add(low + (int) (i * SCATTER % (high - low + 1))));
    }
    if (numbers.size() != sequences) {
      throw new IllegalArgumentException(
          "'%s' has %s numbers; expected %s".formatted(text, numbers.size(), sequences));
    }
    return numbers;
  }

  /** Takes the sizes and the mask. A ragged batch has its size as a word, and a list of lengths. */
  Shape shape() {
    int batch = optionalNumber("b");
    List<Integer> lengths;
    if (batch > 0) {
      lengths = list(take("s(" + LIST + ")").group(1), batch);
    } else {
      lengths =
          Arrays.stream(take("s([\\d,]+)").group(1).split(",")).map(Integer::valueOf).toList();
      take(Integer.toString(lengths.size()));
    }
    int[] heads = numbers("h#/#");
    Window window = take("causal|full").group().equals("full") ? Window.FULL : Window.CAUSAL;
    int newest = window.equals(Window.CAUSAL) ? optionalNumber("window") : 0;
    return new Shape(
        lengths,
        heads[0],
        heads[1],
        number("d"),
        newest > 0 ? new Window(newest - 1L, 0, 0) : window);
  }

  void finish() {
    if (!left.isEmpty()) {
      throw new IllegalArgumentException("this kind of row does not take '" + left.get(0) + "'");
    }
  }
}
