package org.flashattn.samples.generate.jinja;

import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.function.IntPredicate;
import java.util.function.UnaryOperator;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** Python's operations on strings, where Java's differ. */
final class Strings {
  /** Matches what Python counts as white space. */
  static final String SPACE = "[\\p{IsWhite_Space}\\x1c-\\x1f]";

  private static final Pattern ONE_SPACE = Pattern.compile(SPACE);

  private Strings() {}

  static boolean isSpace(int point) {
    return ONE_SPACE.matcher(Character.toString(point)).matches();
  }

  static String stripStart(String text, IntPredicate unwanted) {
    return of(text.codePoints().dropWhile(unwanted));
  }

  static String stripEnd(String text, IntPredicate unwanted) {
    return reverse(stripStart(reverse(text), unwanted));
  }

  static String reverse(String text) {
    return new StringBuilder(text).reverse().toString();
  }

  /** Makes at most {@code limit} cuts, or any number if it is negative. */
  static List<String> split(String text, Optional<String> separator, long limit) {
    if (separator.filter(String::isEmpty).isPresent()) {
      throw new TemplateException("the separator is empty");
    }
    int parts = limit < 0 ? -1 : Math.toIntExact(limit + 1);
    return separator.isPresent()
        ? List.of(text.split(Pattern.quote(separator.get()), parts))
        : Stream.of(stripStart(text, Strings::isSpace).split(SPACE + "+", parts))
            .filter(word -> !word.isEmpty())
            .toList();
  }

  static List<String> lines(String text) {
    List<String> lines = List.of(text.split("\\R|[\\x1c-\\x1e]", -1));
    return lines.get(lines.size() - 1).isEmpty() ? lines.subList(0, lines.size() - 1) : lines;
  }

  /** Makes at most {@code limit} replacements, or any number if it is negative. */
  static String replace(String text, String old, String replacement, long limit) {
    StringBuilder result = new StringBuilder();
    int copied = 0;
    int at = text.indexOf(old);
    for (long count = 0; at >= 0 && count != limit; count++) {
      result.append(text, copied, at).append(replacement);
      copied = at + old.length();
      if (old.isEmpty()) {
        at = at < text.length() ? text.offsetByCodePoints(at, 1) : -1;
      } else {
        at = text.indexOf(old, copied);
      }
    }
    return result.append(text, copied, text.length()).toString();
  }

  /** Gives a word a capital in title case, and small letters after it. */
  static String capitalize(String word) {
    if (word.isEmpty()) {
      return word;
    }
    String first = Character.toString(word.codePointAt(0));
    if (Values.length(first.toUpperCase(Locale.ROOT)) > 1) {
      throw TemplateException.unsupported("the title case of " + first);
    }
    return Character.toString(Character.toTitleCase(word.codePointAt(0)))
        + word.toLowerCase(Locale.ROOT).substring(first.toLowerCase(Locale.ROOT).length());
  }

  /** Replaces each match of {@code pattern} by what {@code change} makes of it. */
  static String rewrite(String text, String pattern, UnaryOperator<String> change) {
    return Pattern.compile(pattern)
        .matcher(text)
        .replaceAll(match -> Matcher.quoteReplacement(change.apply(match.group())));
  }

  private static String of(IntStream points) {
    return points.mapToObj(Character::toString).collect(Collectors.joining());
  }
}
