package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.Set;
import java.util.function.IntPredicate;
import java.util.function.UnaryOperator;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.flashattn.samples.generate.jinja.Values.Tuple;

/** The methods of Python's strings. */
final class StringMethods {
  /** All that Python has, so that one which is missing here does not pass for undefined. */
  static final Set<String> NAMES =
      Set.of(
          """
          capitalize casefold center count encode endswith expandtabs find format format_map index
          isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable
          isspace istitle isupper join ljust lower lstrip maketrans partition removeprefix
          removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines
          startswith strip swapcase title translate upper zfill\
          """
              .split("\\s", -1));

  private StringMethods() {}

  static Object call(String text, String name, Arguments arguments) {
    return switch (name) {
      case "strip" ->
          Strings.stripEnd(Strings.stripStart(text, among(arguments)), among(arguments));
      case "lstrip" -> Strings.stripStart(text, among(arguments));
      case "rstrip" -> Strings.stripEnd(text, among(arguments));
      case "upper" -> arguments.none(text.toUpperCase(Locale.ROOT));
      case "lower" -> arguments.none(text.toLowerCase(Locale.ROOT));
      case "capitalize" -> arguments.none(Strings.capitalize(text));
      case "title" ->
          arguments.none(
              Strings.rewrite(
                  text, "[\\p{IsLowercase}\\p{IsUppercase}\\p{Lt}]+", Strings::capitalize));
      case "startswith" -> choices(arguments.only()).anyMatch(text::startsWith);
      case "endswith" -> choices(arguments.only()).anyMatch(text::endsWith);
      case "removeprefix" -> text.replaceFirst("\\A" + Pattern.quote(part(arguments)), "");
      case "removesuffix" -> text.replaceFirst(Pattern.quote(part(arguments)) + "\\z", "");
      case "find" -> position(text, text.indexOf(part(arguments)));
      case "rfind" -> position(text, text.lastIndexOf(part(arguments)));
      case "count" -> Strings.split(text, Optional.of(part(arguments)), -1).size() - 1L;
      case "split" -> split(text, arguments, UnaryOperator.identity());
      case "rsplit" -> {
        List<String> parts = new ArrayList<>(split(text, arguments, Strings::reverse));
        Collections.reverse(parts);
        yield parts;
      }
      case "splitlines" -> arguments.none(Strings.lines(text));
      case "replace" -> {
        Arguments given = arguments.bind("old", "new", "count");
        yield Strings.replace(text, given.text(0), given.text(1), given.integer(2, -1));
      }
      case "join" ->
          Values.stream(arguments.only()).map(Values::string).collect(Collectors.joining(text));
      case "format" -> Formats.braces(text, arguments);
      default -> throw TemplateException.unsupported("the string method " + name);
    };
  }

  private static IntPredicate among(Arguments arguments) {
    Optional<String> characters = arguments.bind("chars").find(0).map(Values::string);
    return characters.isPresent()
        ? point -> characters.get().indexOf(point) >= 0
        : Strings::isSpace;
  }

  private static String part(Arguments arguments) {
    return Values.string(arguments.only());
  }

  private static Stream<String> choices(Object value) {
    return (value instanceof Tuple tuple ? tuple.items() : List.of(value))
        .stream().map(Values::string);
  }

  private static long position(String text, int index) {
    return index < 0 ? -1 : text.codePointCount(0, index);
  }

  /** Splits from the right if {@code mirror} reverses a string. */
  private static List<String> split(
      String text, Arguments arguments, UnaryOperator<String> mirror) {
    Arguments given = arguments.bind("sep", "maxsplit");
    Optional<String> separator = given.find(0).map(Values::string).map(mirror);
    return Strings.split(mirror.apply(text), separator, given.integer(1, -1)).stream()
        .map(mirror)
        .toList();
  }
}
