package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiConsumer;
import java.util.function.BiFunction;
import java.util.function.Supplier;
import org.flashattn.samples.generate.jinja.Statement.Flow;
import org.flashattn.samples.generate.jinja.Token.Kind;
import org.flashattn.samples.generate.jinja.Values.Namespace;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** Jinja2's tags, with the loop controls and the {@code generation} tag of transformers. */
final class StatementParser {
  private final Tokens tokens;
  private final ExpressionParser expressions;
  private Names names = new Names(null);
  private boolean inLoop;

  StatementParser(Tokens tokens) {
    this.tokens = tokens;
    expressions = new ExpressionParser(tokens, name -> names.use(name));
  }

  Statement template() {
    Statement body = statements();
    return (scope, out) -> body.run(names.enter(scope), out);
  }

  /** Reads up to the name of one of those tags, or to the end if none is given. */
  private Statement statements(String... ends) {
    List<Statement> statements = new ArrayList<>();
    while (tokens.peek().kind() != Kind.END && !(tokens.at("{%") && tokens.peek(1).is(ends))) {
      statements.add(located(tokens.peek().line(), statement()));
    }
    if (ends.length > 0 && !tokens.skip("{%")) {
      throw tokens.unexpected(ends[ends.length - 1]);
    }
    return (scope, out) -> {
      for (Statement statement : statements) {
        Flow flow = statement.run(scope, out);
        if (flow != Flow.ON) {
          return flow;
        }
      }
      return Flow.ON;
    };
  }

  private static Statement located(int line, Statement statement) {
    return (scope, out) -> {
      try {
        return statement.run(scope, out);
      } catch (TemplateException e) {
        throw e.at(line);
      } catch (ArithmeticException e) {
        throw new TemplateException(e.getMessage()).at(line);
      }
    };
  }

  private Statement statement() {
    Token first = tokens.next();
    if (first.kind() == Kind.TEXT) {
      return print(scope -> first.text());
    } else if (first.is("{{")) {
      Statement print = print(expressions.tuple(expressions::conditional));
      tokens.expect("}}");
      return print;
    }
    String tag = tokens.name();
    Statement statement =
        switch (tag) {
          case "if" -> conditional();
          case "for" -> loop();
          case "set" -> assignment();
          case "macro" -> macro();
          case "filter" -> print(filtered(expressions.filter(), "endfilter"));
          case "generation" -> print(filtered((scope, text) -> text, "endgeneration"));
          case "break", "continue" -> {
            if (!inLoop) {
              throw new TemplateException(tag + " is outside a loop").at(first.line());
            }
            yield (scope, out) -> tag.equals("break") ? Flow.BREAK : Flow.CONTINUE;
          }
          default ->
              throw (tag.matches("end.*|else|elif")
                      ? new TemplateException(tag + " is out of place")
                      : TemplateException.unsupported("the tag " + tag))
                  .at(first.line());
        };
    tokens.expect("%}");
    return statement;
  }

  /** Reads the end of an opening tag, and what follows it. */
  private Statement body(String... ends) {
    tokens.skip(":");
    tokens.expect("%}");
    return statements(ends);
  }

  private Statement conditional() {
    Expression test = expressions.tuple(expressions::or);
    names.conditions++;
    Statement then = body("elif", "else", "endif");
    Statement otherwise;
    if (tokens.skip("elif")) {
      otherwise = located(tokens.peek().line(), conditional());
    } else {
      otherwise = tokens.skip("else") ? body("endif") : (scope, out) -> Flow.ON;
      tokens.expect("endif");
    }
    names.conditions--;
    return (scope, out) -> (Values.isTrue(test.evaluate(scope)) ? then : otherwise).run(scope, out);
  }

  private Statement loop() {
    List<String> variables = new ArrayList<>();
    BiConsumer<Scope, Object> target = targets(variables);
    tokens.expect("in");
    Expression items = expressions.tuple(expressions::or);
    Block<Expression> test =
        inner(
            variables, false, () -> tokens.skip("if") ? expressions.conditional() : scope -> true);
    Block<Statement> body = inner(variables, true, () -> body("else", "endfor"));
    Block<Statement> otherwise =
        inner(
            List.of(),
            inLoop,
            () -> tokens.skip("else") ? body("endfor") : (scope, out) -> Flow.ON);
    tokens.expect("endfor");
    return (scope, out) -> {
      BiFunction<Block<?>, Object, Scope> turn =
          (block, item) -> {
            Scope inside = block.names().enter(scope);
            target.accept(inside, item);
            return inside;
          };
      Loop loop =
          new Loop(
              Values.stream(items.evaluate(scope))
                  .filter(item -> Values.isTrue(test.code().evaluate(turn.apply(test, item))))
                  .iterator());
      // Jinja2 runs the else part unless some turn reached the end of the body.
      boolean completed = false;
      Flow flow = Flow.ON;
      while (flow != Flow.BREAK && loop.hasNext()) {
        Scope inside = turn.apply(body, loop.next());
        inside.set("loop", loop);
        flow = body.code().run(inside, out);
        completed |= flow == Flow.ON;
      }
      return completed ? Flow.ON : otherwise.code().run(otherwise.names().enter(scope), out);
    };
  }

  private Statement assignment() {
    List<String> variables = new ArrayList<>();
    BiConsumer<Scope, Object> target = tokens.peek(1).is(".") ? field() : targets(variables);
    Expression value =
        tokens.skip("=")
            ? expressions.tuple(expressions::conditional)
            : filtered(tokens.skip("|") ? expressions.filter() : (scope, text) -> text, "endset");
    variables.forEach(names::assign);
    return (scope, out) -> {
      target.accept(scope, value.evaluate(scope));
      return Flow.ON;
    };
  }

  private BiConsumer<Scope, Object> field() {
    String name = tokens.name();
    tokens.expect(".");
    String field = tokens.name();
    names.use(name);
    return (scope, value) -> {
      if (!(scope.get(name) instanceof Namespace namespace)) {
        throw Values.mismatch(scope.get(name), "a namespace");
      }
      namespace.fields.put(field, value);
    };
  }

  /** Reads a name, or several that unpack a value, and adds them to {@code variables}. */
  private BiConsumer<Scope, Object> targets(List<String> variables) {
    List<BiConsumer<Scope, Object>> parts = new ArrayList<>();
    do {
      if (tokens.skip("(")) {
        parts.add(targets(variables));
        tokens.expect(")");
      } else {
        String name = tokens.name();
        variables.add(name);
        parts.add((scope, value) -> scope.set(name, value));
      }
    } while (tokens.skip(","));
    if (parts.size() == 1) {
      return parts.get(0);
    }
    return (scope, value) -> {
      List<Object> values = Values.unpack(value, parts.size());
      for (int i = 0; i < parts.size(); i++) {
        parts.get(i).accept(scope, values.get(i));
      }
    };
  }

  private Statement macro() {
    String name = tokens.name();
    names.assign(name);
    Map<String, Expression> parameters = new LinkedHashMap<>();
    Block<Statement> body =
        inner(
            List.of(),
            false,
            () -> {
              tokens.expect("(");
              tokens.list(")", () -> parameter(parameters));
              return body("endmacro");
            });
    tokens.expect("endmacro");
    String[] keys = parameters.keySet().toArray(String[]::new);
    return (scope, out) -> {
      Routine macro =
          arguments -> {
            Arguments given = arguments.bind(keys);
            Scope inside = body.names().enter(scope);
            for (int i = 0; i < keys.length; i++) {
              inside.set(keys[i], given.get(i, new Undefined(keys[i])));
            }
            for (int i = 0; i < keys.length; i++) {
              if (!given.has(i)) {
                inside.set(keys[i], parameters.get(keys[i]).evaluate(inside));
              }
            }
            return body.code().capture(inside);
          };
      scope.set(name, macro);
      return Flow.ON;
    };
  }

  private void parameter(Map<String, Expression> defaults) {
    String name = tokens.name();
    names.use(name);
    defaults.put(name, tokens.skip("=") ? expressions.conditional() : scope -> new Undefined(name));
  }

  /** Reads a block whose text goes through a filter. */
  private Expression filtered(BiFunction<Scope, Object, Object> filter, String end) {
    Block<Statement> body = inner(List.of(), false, () -> body(end));
    tokens.expect(end);
    return scope -> {
      Scope inside = body.names().enter(scope);
      return filter.apply(inside, body.code().capture(inside));
    };
  }

  private static Statement print(Expression value) {
    return (scope, out) -> {
      out.append(Printing.text(value.evaluate(scope)));
      return Flow.ON;
    };
  }

  /** Reads code that has variables of its own. */
  private <T> Block<T> inner(List<String> variables, boolean mayBreak, Supplier<T> reader) {
    boolean wasInLoop = inLoop;
    inLoop = mayBreak;
    names = new Names(names);
    variables.forEach(names::use);
    Block<T> block = new Block<>(names, reader.get());
    names = names.outer;
    inLoop = wasInLoop;
    return block;
  }

  private record Block<T>(Names names, T code) {}
}
