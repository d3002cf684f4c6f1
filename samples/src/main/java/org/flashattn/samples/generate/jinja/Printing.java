package org.flashattn.samples.generate.jinja;

import java.math.BigDecimal;
import java.math.MathContext;
import java.util.List;
import java.util.stream.Collectors;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.generate.jinja.Values.None;
import org.flashattn.samples.generate.jinja.Values.Tuple;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** Python's {@code str} and {@code repr}. */
final class Printing {
  private Printing() {}

  static String text(Object value) {
    if (Values.plain(value) instanceof String text) {
      return text;
    }
    return value instanceof Undefined ? "" : literal(value);
  }

  static String literal(Object value) {
    if (value instanceof String text) {
      return quote(text);
    } else if (value instanceof Boolean flag) {
      return flag ? "True" : "False";
    } else if (value instanceof Long) {
      return value.toString();
    } else if (value instanceof Double real) {
      return (Math.copySign(1, real) < 0 ? "-" : "") + decimal(Math.abs(Arithmetic.finite(real)));
    } else if (value instanceof None || value instanceof Undefined) {
      return value instanceof None ? "None" : "Undefined";
    } else if (value instanceof List) {
      return "[" + items(value) + "]";
    } else if (value instanceof Tuple tuple) {
      return "(" + items(value) + (tuple.items().size() == 1 ? ",)" : ")");
    } else if (value instanceof Dict dict) {
      return "{" + String.join(", ", dict.map((key, x) -> literal(key) + ": " + literal(x))) + "}";
    }
    throw TemplateException.unsupported("printing a " + Values.type(value));
  }

  private static String items(Object sequence) {
    return Values.stream(sequence).map(Printing::literal).collect(Collectors.joining(", "));
  }

  private static String quote(String text) {
    String quote = text.contains("'") && !text.contains("\"") ? "\"" : "'";
    String special = "[\\\\" + quote + "\\p{C}\\p{Z}&&[^ ]]";
    return quote + Strings.rewrite(text, special, x -> escape(x.codePointAt(0))) + quote;
  }

  private static String escape(int point) {
    int simple = "\n\r\t\\'".indexOf(point);
    return simple >= 0
        ? "\\" + "nrt\\'".charAt(simple)
        : Text.format(point < 0x100 ? "\\x%02x" : point < 0x10000 ? "\\u%04x" : "\\U%08x", point);
  }

  /** Uses the fewest digits that identify the number, which Java 17 does not always do. */
  private static String decimal(double magnitude) {
    BigDecimal digits = BigDecimal.ZERO;
    for (int count = 1; digits.doubleValue() != magnitude; count++) {
      digits = new BigDecimal(magnitude).round(new MathContext(count)).stripTrailingZeros();
    }
    int exponent = digits.precision() - digits.scale() - 1;
    return exponent < -4 || exponent >= 16
        ? digits.movePointLeft(exponent).toPlainString() + Text.format("e%+03d", exponent)
        : digits.toPlainString() + (digits.scale() > 0 ? "" : ".0");
  }
}
