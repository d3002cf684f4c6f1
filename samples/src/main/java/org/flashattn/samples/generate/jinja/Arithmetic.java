package org.flashattn.samples.generate.jinja;

import java.math.BigInteger;
import java.util.List;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.samples.generate.jinja.Values.Safe;
import org.flashattn.samples.generate.jinja.Values.Tuple;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/**
 * Python's binary operators, and Jinja's tilde. Integers have 64 bits, and overflow is an error.
 */
final class Arithmetic {
  private static final long MAX_REPEATED_LENGTH = 1 << 24;

  private Arithmetic() {}

  static Object apply(String operator, Object left, Object right) {
    if (operator.equals("~")) {
      return Printing.text(left) + Printing.text(right);
    } else if (Values.isNumber(left) && Values.isNumber(right)) {
      return numbers(operator, Values.number(left), Values.number(right));
    } else if (operator.equals("%") && left instanceof String format) {
      return Formats.percent(format, right instanceof Tuple tuple ? tuple.items() : List.of(right));
    } else if (operator.equals("*") && (left instanceof Long || right instanceof Long)) {
      return left instanceof Long count ? repeat(right, count) : repeat(left, (Long) right);
    } else if (operator.equals("+")) {
      if (left instanceof String a && right instanceof String b) {
        return a + b;
      } else if (Values.plain(left) instanceof String && Values.plain(right) instanceof String) {
        return new Safe(escape(left) + escape(right));
      } else if (Comparisons.areSequences(left, right)) {
        return Members.like(
            left, Stream.concat(Values.stream(left), Values.stream(right)).toList());
      }
    }
    if (left instanceof Undefined || right instanceof Undefined) {
      throw Values.mismatch(left instanceof Undefined ? left : right, "a value");
    }
    throw new TemplateException(
        "cannot compute %s %s %s".formatted(Values.type(left), operator, Values.type(right)));
  }

  static double finite(double value) {
    if (!Double.isFinite(value)) {
      throw TemplateException.unsupported("a number that is not finite");
    }
    return value;
  }

  private static Object numbers(String operator, Number left, Number right) {
    if (List.of("/", "//", "%").contains(operator) && right.doubleValue() == 0) {
      throw new TemplateException("division by zero");
    }
    if (left instanceof Long a && right instanceof Long b && !operator.equals("/")) {
      return switch (operator) {
        case "+" -> Math.addExact(a, b);
        case "-" -> Math.subtractExact(a, b);
        case "*" -> Math.multiplyExact(a, b);
        case "//" -> Math.floorDiv(a, b);
        case "%" -> Math.floorMod(a, b);
        default -> power(a, b);
      };
    }
    double a = left.doubleValue();
    double b = right.doubleValue();
    return switch (operator) {
      case "+" -> a + b;
      case "-" -> a - b;
      case "*" -> a * b;
      case "/" -> a / b;
      default -> throw TemplateException.unsupported(operator + " on floats");
    };
  }

  private static long power(long base, long exponent) {
    if (exponent < 0 || exponent >= Long.SIZE) {
      throw TemplateException.unsupported("the exponent " + exponent);
    }
    return BigInteger.valueOf(base).pow((int) exponent).longValueExact();
  }

  private static Object repeat(Object sequence, long count) {
    List<Object> items = Values.list(sequence);
    long length = Math.multiplyExact(Math.max(0, count), items.size());
    if (length > MAX_REPEATED_LENGTH) {
      throw TemplateException.unsupported("a repetition of length " + length);
    }
    return Members.like(
        sequence,
        IntStream.range(0, (int) length).mapToObj(i -> items.get(i % items.size())).toList());
  }

  private static String escape(Object text) {
    return text instanceof Safe safe
        ? safe.text()
        : Values.string(text)
            .replace("&", "&amp;")
            .replace("<", "&lt;")
            .replace(">", "&gt;")
            .replace("'", "&#39;")
            .replace("\"", "&#34;");
  }
}
