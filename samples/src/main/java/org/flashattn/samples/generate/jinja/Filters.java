package org.flashattn.samples.generate.jinja;

import java.math.BigDecimal;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import org.flashattn.samples.generate.jinja.Values.Safe;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** Jinja2's filters of single values. Those of collections are in {@link ListFilters}. */
final class Filters {
  private Filters() {}

  static Object apply(Object value, Arguments arguments) {
    String name = arguments.name();
    return switch (name) {
      case "default", "d" -> {
        Arguments given = arguments.bind("default_value", "boolean");
        boolean isMissing = value instanceof Undefined || (given.flag(1) && !Values.isTrue(value));
        yield isMissing ? given.get(0, "") : value;
      }
      case "string" -> arguments.none(value instanceof Safe ? value : Printing.text(value));
      case "safe" -> arguments.none(new Safe(Printing.text(value)));
      case "tojson" -> new Json(arguments).write(value);
      case "trim" -> StringMethods.call(text(value), "strip", arguments);
      case "upper", "lower", "capitalize" -> StringMethods.call(text(value), name, arguments);
      case "title" ->
          arguments.none(
              Strings.rewrite(text(value), "[^-({\\[<" + Strings.SPACE + "]+", Filters::title));
      case "replace" -> {
        Arguments given = arguments.bind("old", "new", "count");
        yield Strings.replace(
            Printing.text(value),
            Printing.text(given.get(0)),
            Printing.text(given.get(1)),
            given.integer(2, -1));
      }
      case "format" -> {
        new Arguments(name, List.of(), arguments.named()).bind();
        yield Formats.percent(text(value), arguments.positional());
      }
      case "indent" -> indent(Values.string(value), arguments.bind("width", "first", "blank"));
      case "int" -> {
        Object fallback = arguments.bind("default").get(0, 0L);
        yield decimal(value).<Object>map(x -> x.toBigInteger().longValueExact()).orElse(fallback);
      }
      case "float" -> {
        Object fallback = arguments.bind("default").get(0, 0.0);
        yield decimal(value).<Object>map(BigDecimal::doubleValue).orElse(fallback);
      }
      case "abs" ->
          arguments.none(
              value instanceof Double real
                  ? (Object) Math.abs(real)
                  : (Object) Math.absExact(Values.integer(value)));
      default -> ListFilters.apply(value, arguments);
    };
  }

  /** Reads a width, which is a number of spaces or the string to use. */
  static String indentation(Object width) {
    return Values.string(width instanceof String ? width : Arithmetic.apply("*", " ", width));
  }

  /** Refuses a safe string, since the result would have to stay one. */
  private static String text(Object value) {
    return value instanceof Safe ? Values.string(value) : Printing.text(value);
  }

  private static String title(String word) {
    int second = word.offsetByCodePoints(0, 1);
    return word.substring(0, second).toUpperCase(Locale.ROOT)
        + word.substring(second).toLowerCase(Locale.ROOT);
  }

  private static String indent(String text, Arguments given) {
    String margin = indentation(given.get(0, 4L));
    List<String> lines = Strings.lines(text + "\n");
    StringBuilder out = new StringBuilder(given.flag(1) ? margin : "").append(lines.get(0));
    for (String line : lines.subList(1, lines.size())) {
      out.append('\n').append(line.isEmpty() && !given.flag(2) ? "" : margin).append(line);
    }
    return out.toString();
  }

  /** Returns nothing for what Python cannot read as a number, and refuses its rarer spellings. */
  private static Optional<BigDecimal> decimal(Object value) {
    if (value instanceof Undefined) {
      throw Values.mismatch(value, "a value");
    }
    String text = Printing.text(Values.isNumber(value) ? Values.number(value) : value);
    text = Strings.stripEnd(Strings.stripStart(text, Strings::isSpace), Strings::isSpace);
    if (text.matches("[-+]?(\\d+\\.?\\d*|\\.\\d+)([eE][-+]?\\d{1,3})?")) {
      return Optional.of(new BigDecimal(text));
    } else if (text.matches("(?i)[-+]?(nan|inf|infinity|\\.?\\p{Nd}[-+\\p{Nd}_.e]*)")) {
      throw TemplateException.unsupported("reading " + text + " as a number");
    }
    return Optional.empty();
  }
}
