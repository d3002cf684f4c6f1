package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiConsumer;
import java.util.function.BiFunction;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import org.flashattn.samples.generate.jinja.Token.Kind;
import org.flashattn.samples.generate.jinja.Values.None;
import org.flashattn.samples.generate.jinja.Values.Tuple;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** Jinja2's grammar of expressions, from the operators that bind least to those that bind most. */
final class ExpressionParser {
  private static final List<List<String>> ARITHMETIC =
      List.of(List.of("+", "-"), List.of("~"), List.of("*", "/", "//", "%"), List.of("**"));

  private final Tokens tokens;
  private final Consumer<String> onVariable;

  ExpressionParser(Tokens tokens, Consumer<String> onVariable) {
    this.tokens = tokens;
    this.onVariable = onVariable;
  }

  /** Reads one item, or several with commas, which make a tuple. */
  Expression tuple(Supplier<Expression> item) {
    Expression first = item.get();
    if (!tokens.at(",")) {
      return first;
    }
    List<Expression> items = new ArrayList<>(List.of(first));
    while (tokens.skip(",") && !tokens.at(")", "}}", "%}")) {
      items.add(item.get());
    }
    return scope -> new Tuple(evaluate(items, scope));
  }

  Expression conditional() {
    Expression result = or();
    while (tokens.skip("if")) {
      Expression then = result;
      Expression test = or();
      Expression otherwise =
          tokens.skip("else") ? conditional() : scope -> new Undefined("an if without else");
      result = scope -> (Values.isTrue(test.evaluate(scope)) ? then : otherwise).evaluate(scope);
    }
    return result;
  }

  Expression or() {
    return logical("or", true, () -> logical("and", false, this::not));
  }

  private Expression logical(String word, boolean decisive, Supplier<Expression> operand) {
    Expression left = operand.get();
    if (!tokens.skip(word)) {
      return left;
    }
    Expression right = logical(word, decisive, operand);
    return scope -> {
      Object value = left.evaluate(scope);
      return Values.isTrue(value) == decisive ? value : right.evaluate(scope);
    };
  }

  private Expression not() {
    if (!tokens.skip("not")) {
      return comparison();
    }
    Expression operand = not();
    return scope -> !Values.isTrue(operand.evaluate(scope));
  }

  private Expression comparison() {
    Expression first = arithmetic(0);
    List<Map.Entry<String, Expression>> chain = new ArrayList<>();
    while (tokens.at("==", "!=", "<", "<=", ">", ">=", "in")
        || (tokens.at("not") && tokens.peek(1).is("in"))) {
      String operator = (tokens.skip("not") ? "not " : "") + tokens.next().text();
      chain.add(Map.entry(operator, arithmetic(0)));
    }
    if (chain.isEmpty()) {
      return first;
    }
    return scope -> {
      Object left = first.evaluate(scope);
      for (Map.Entry<String, Expression> link : chain) {
        Object right = link.getValue().evaluate(scope);
        if (!Comparisons.holds(link.getKey(), left, right)) {
          return false;
        }
        left = right;
      }
      return true;
    };
  }

  private Expression arithmetic(int level) {
    if (level == ARITHMETIC.size()) {
      return filtered(signed());
    }
    Expression result = arithmetic(level + 1);
    while (ARITHMETIC.get(level).stream().anyMatch(tokens::at)) {
      String operator = tokens.next().text();
      Expression left = result;
      Expression right = arithmetic(level + 1);
      result = scope -> Arithmetic.apply(operator, left.evaluate(scope), right.evaluate(scope));
    }
    return result;
  }

  private Expression filtered(Expression operand) {
    if (tokens.skip("|")) {
      BiFunction<Scope, Object, Object> filter = filter();
      return filtered(scope -> filter.apply(scope, operand.evaluate(scope)));
    }
    return tokens.skip("is") ? filtered(test(operand)) : operand;
  }

  /** Reads filters with bars between them. */
  BiFunction<Scope, Object, Object> filter() {
    String name = tokens.name();
    Function<Scope, Arguments> arguments = arguments(name);
    BiFunction<Scope, Object, Object> rest = tokens.skip("|") ? filter() : (scope, value) -> value;
    return (scope, value) -> rest.apply(scope, Filters.apply(value, arguments.apply(scope)));
  }

  private Expression test(Expression operand) {
    boolean negated = tokens.skip("not");
    String name = tokens.name();
    Function<Scope, Arguments> arguments;
    if (tokens.at("[", "{")
        || (tokens.peek().kind() != Kind.SYMBOL && !tokens.at("else", "or", "and"))) {
      Expression argument = postfix(primary(), name);
      arguments = scope -> new Arguments(name, List.of(argument.evaluate(scope)), Map.of());
    } else {
      arguments = arguments(name);
    }
    return scope -> Predicates.test(operand.evaluate(scope), arguments.apply(scope)) != negated;
  }

  private Expression signed() {
    if (!tokens.at("-", "+")) {
      String name = tokens.peek().text();
      return postfix(primary(), name);
    }
    long sign = tokens.next().is("-") ? -1 : 1;
    Expression operand = signed();
    return scope -> Arithmetic.apply("*", sign, Values.number(operand.evaluate(scope)));
  }

  /** Reads attributes, subscripts and calls. Messages call the operand {@code name}. */
  private Expression postfix(Expression operand, String name) {
    if (tokens.skip(".")) {
      if (tokens.peek().kind() == Kind.NUMBER) {
        Object index = number();
        return postfix(scope -> Members.item(operand.evaluate(scope), index), name);
      }
      String attribute = tokens.name();
      return postfix(scope -> Members.attribute(operand.evaluate(scope), attribute), attribute);
    } else if (tokens.skip("[")) {
      return postfix(subscript(operand), name);
    } else if (tokens.at("(")) {
      Function<Scope, Arguments> arguments = arguments(name);
      return postfix(
          scope -> Values.routine(operand.evaluate(scope)).call(arguments.apply(scope)), name);
    }
    return operand;
  }

  private Expression subscript(Expression operand) {
    if (tokens.at("]")) {
      throw tokens.unexpected("a subscript");
    }
    List<Expression> parts = new ArrayList<>();
    do {
      parts.add(tokens.at(":", "]") ? scope -> None.NONE : conditional());
    } while (tokens.skip(":"));
    tokens.expect("]");
    if (parts.size() == 1) {
      return scope -> Members.item(operand.evaluate(scope), parts.get(0).evaluate(scope));
    }
    return scope ->
        Members.slice(
            operand.evaluate(scope), new Arguments("a slice", evaluate(parts, scope), Map.of()));
  }

  /** Reads arguments in brackets, if there are any. */
  private Function<Scope, Arguments> arguments(String name) {
    List<BiConsumer<Scope, Arguments>> parts = new ArrayList<>();
    if (tokens.skip("(")) {
      tokens.list(")", () -> parts.add(argument()));
    }
    return scope -> {
      Arguments arguments = new Arguments(name, new ArrayList<>(), new LinkedHashMap<>());
      parts.forEach(part -> part.accept(scope, arguments));
      return arguments;
    };
  }

  /** Reads an argument, and returns what adds it to a call. */
  private BiConsumer<Scope, Arguments> argument() {
    String prefix = tokens.at("*", "**") || tokens.peek(1).is("=") ? tokens.next().text() : "";
    boolean isNamed = tokens.skip("=");
    Expression argument = conditional();
    return (scope, call) -> {
      Object value = argument.evaluate(scope);
      if (isNamed) {
        call.named().put(prefix, value);
      } else if (prefix.equals("**")) {
        Dict named = Values.dict(value);
        named
            .keys()
            .forEach(key -> call.named().put(Values.string(key), named.find(key).orElseThrow()));
      } else {
        call.positional().addAll(prefix.equals("*") ? Values.list(value) : List.of(value));
      }
    };
  }

  private Expression primary() {
    if (tokens.skip("(")) {
      Expression inner = tokens.at(")") ? constant(new Tuple(List.of())) : tuple(this::conditional);
      tokens.expect(")");
      return inner;
    } else if (tokens.skip("[")) {
      List<Expression> items = new ArrayList<>();
      tokens.list("]", () -> items.add(conditional()));
      return scope -> evaluate(items, scope);
    } else if (tokens.skip("{")) {
      List<Expression> pairs = new ArrayList<>();
      tokens.list("}", () -> pairs.add(pair()));
      return scope -> Dict.of(evaluate(pairs, scope));
    }
    return switch (tokens.peek().kind()) {
      case NAME -> word(tokens.name());
      case NUMBER -> constant(number());
      case STRING -> constant(strings());
      default -> throw tokens.unexpected("a value");
    };
  }

  private Expression pair() {
    Expression key = conditional();
    tokens.expect(":");
    List<Expression> pair = List.of(key, conditional());
    return scope -> evaluate(pair, scope);
  }

  private Expression word(String word) {
    return switch (word) {
      case "true", "True" -> constant(true);
      case "false", "False" -> constant(false);
      case "none", "None" -> constant(None.NONE);
      default -> {
        onVariable.accept(word);
        yield scope -> scope.get(word);
      }
    };
  }

  private Object number() {
    String digits = tokens.peek().text().replace("_", "");
    if (digits.matches("\\d{19,}")) {
      throw tokens.unexpected("an integer of at most 18 digits");
    }
    tokens.next();
    if (digits.matches("\\d+")) {
      return Long.valueOf(digits);
    }
    return Double.valueOf(digits);
  }

  private String strings() {
    return tokens.peek().kind() == Kind.STRING ? tokens.next().text() + strings() : "";
  }

  private static Expression constant(Object value) {
    return scope -> value;
  }

  private static List<Object> evaluate(List<Expression> items, Scope scope) {
    return items.stream().map(item -> item.evaluate(scope)).toList();
  }
}
