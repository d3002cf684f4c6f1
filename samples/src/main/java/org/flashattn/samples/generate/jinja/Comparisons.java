package org.flashattn.samples.generate.jinja;

import java.math.BigDecimal;
import java.util.Arrays;
import java.util.List;
import org.flashattn.samples.generate.jinja.Values.Tuple;
import org.flashattn.samples.generate.jinja.Values.Undefined;
import org.flashattn.samples.generate.jinja.Values.View;

/** Python's equality, order and membership. A string never equals a number. */
final class Comparisons {
  private Comparisons() {}

  static boolean holds(String operator, Object left, Object right) {
    return switch (operator) {
      case "==" -> equal(left, right);
      case "!=" -> !equal(left, right);
      case "<" -> order(left, right) < 0;
      case "<=" -> order(left, right) <= 0;
      case ">" -> order(left, right) > 0;
      case ">=" -> order(left, right) >= 0;
      case "in" -> contains(right, left);
      case "not in" -> !contains(right, left);
      default -> throw new AssertionError(operator);
    };
  }

  static boolean equal(Object left, Object right) {
    if (Values.isNumber(left) && Values.isNumber(right)) {
      return order(left, right) == 0;
    } else if (left instanceof View && right instanceof View) {
      throw TemplateException.unsupported("comparing a " + Values.type(left));
    } else if (areSequences(left, right)) {
      List<Object> a = Values.list(left);
      List<Object> b = Values.list(right);
      return a.size() == b.size() && firstDifference(a, b) == a.size();
    } else if (left instanceof Dict a && right instanceof Dict b) {
      return a.keys().size() == b.keys().size()
          && !a.map((key, x) -> b.find(key).filter(y -> equal(x, y)).isPresent()).contains(false);
    }
    return (left instanceof Undefined && right instanceof Undefined)
        || Values.plain(left).equals(Values.plain(right));
  }

  static int order(Object left, Object right) {
    if (Values.isNumber(left) && Values.isNumber(right)) {
      return exact(Values.number(left)).compareTo(exact(Values.number(right)));
    } else if (Values.plain(left) instanceof String a && Values.plain(right) instanceof String b) {
      return Arrays.compare(a.codePoints().toArray(), b.codePoints().toArray());
    } else if (areSequences(left, right)) {
      List<Object> a = Values.list(left);
      List<Object> b = Values.list(right);
      int i = firstDifference(a, b);
      return i < a.size() && i < b.size() ? order(a.get(i), b.get(i)) : a.size() - b.size();
    }
    throw new TemplateException("cannot order " + Values.type(left) + " and " + Values.type(right));
  }

  /** Whether both are lists, or both tuples. */
  static boolean areSequences(Object left, Object right) {
    return (left instanceof List && right instanceof List)
        || (left instanceof Tuple && right instanceof Tuple);
  }

  private static boolean contains(Object whole, Object part) {
    return Values.plain(whole) instanceof String text
        ? text.contains(Values.string(Values.plain(part)))
        : Values.stream(whole).anyMatch(item -> equal(item, part));
  }

  private static int firstDifference(List<Object> a, List<Object> b) {
    int i = 0;
    while (i < a.size() && i < b.size() && equal(a.get(i), b.get(i))) {
      i++;
    }
    return i;
  }

  private static BigDecimal exact(Number number) {
    return number instanceof Double real
        ? new BigDecimal(Arithmetic.finite(real))
        : BigDecimal.valueOf(number.longValue());
  }
}
