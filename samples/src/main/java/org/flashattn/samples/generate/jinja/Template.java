package org.flashattn.samples.generate.jinja;

import java.time.LocalDateTime;
import java.util.Map;

/** Renders a template. It can reach nothing but its variables and the time that it is given. */
public final class Template {
  private Template() {}

  /**
   * Returns the text that Jinja2 would.
   *
   * @param variables strings, booleans, nulls, and lists and maps of them
   * @param now the time for {@code strftime_now}
   * @throws TemplateException if Jinja2 would fail too, or the template needs something unsupported
   */
  public static String render(String source, Map<String, ?> variables, LocalDateTime now) {
    Scope scope = Globals.scope(now);
    variables.forEach((name, value) -> scope.set(name, Values.of(value)));
    StringBuilder out = new StringBuilder();
    try {
      new StatementParser(Lexer.read(source)).template().run(scope, out);
    } catch (StackOverflowError e) {
      throw new TemplateException("it nests or recurses too deeply");
    }
    return out.toString();
  }
}
