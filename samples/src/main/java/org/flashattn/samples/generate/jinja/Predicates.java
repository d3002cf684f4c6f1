package org.flashattn.samples.generate.jinja;

import org.flashattn.samples.generate.jinja.Values.Generator;
import org.flashattn.samples.generate.jinja.Values.None;
import org.flashattn.samples.generate.jinja.Values.Undefined;
import org.flashattn.samples.generate.jinja.Values.View;

/** Jinja2's tests, which follow {@code is}. */
final class Predicates {
  private Predicates() {}

  static boolean test(Object value, Arguments arguments) {
    String name = arguments.name();
    return switch (name) {
      case "==", "!=", "<", "<=", ">", ">=", "in" ->
          Comparisons.holds(name, value, arguments.only());
      case "eq", "equalto" -> Comparisons.equal(value, arguments.only());
      case "ne" -> !Comparisons.equal(value, arguments.only());
      case "lt", "lessthan" -> Comparisons.holds("<", value, arguments.only());
      case "le" -> Comparisons.holds("<=", value, arguments.only());
      case "gt", "greaterthan" -> Comparisons.holds(">", value, arguments.only());
      case "ge" -> Comparisons.holds(">=", value, arguments.only());
      case "divisibleby" -> Values.integer(value) % Values.integer(arguments.only()) == 0;
      case "sameas" -> {
        Object other = arguments.only();
        if (!(other instanceof Boolean || other instanceof None)) {
          throw TemplateException.unsupported("sameas with a " + Values.type(other));
        }
        yield other.equals(value);
      }
      default -> {
        boolean result = is(name, value);
        arguments.bind();
        yield result;
      }
    };
  }

  private static boolean is(String name, Object value) {
    return switch (name) {
      case "defined" -> !(value instanceof Undefined);
      case "undefined" -> value instanceof Undefined;
      case "none" -> value instanceof None;
      case "boolean" -> value instanceof Boolean;
      case "true" -> value instanceof Boolean flag && flag;
      case "false" -> value instanceof Boolean flag && !flag;
      case "integer" -> value instanceof Long;
      case "float" -> value instanceof Double;
      case "number" -> Values.isNumber(value);
      case "string" -> Values.plain(value) instanceof String;
      case "mapping" -> value instanceof Dict;
      case "iterable" ->
          Values.hasLength(value) || value instanceof Generator || value instanceof Loop;
      case "sequence" ->
          value instanceof View view ? view.type().equals("range") : Values.hasLength(value);
      case "callable" ->
          value instanceof Routine || value instanceof Undefined || value instanceof Loop;
      case "odd" -> Values.integer(value) % 2 != 0;
      case "even" -> Values.integer(value) % 2 == 0;
      default -> throw TemplateException.unsupported("the test " + name);
    };
  }
}
