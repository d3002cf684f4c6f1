package org.flashattn.samples.generate.jinja;

import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** The variables of the template, of a macro's call, or of one turn of a loop. */
final class Scope {
  /** Jinja2 gives these a meaning, so they must not pass for undefined. */
  private static final Set<String> RESERVED =
      Set.of("caller", "cycler", "joiner", "kwargs", "lipsum", "self", "varargs");

  /** Null for the outermost. */
  private final Scope outer;

  private final Map<String, Object> variables = new HashMap<>();

  Scope(Scope outer) {
    this.outer = outer;
  }

  Object get(String name) {
    for (Scope scope = this; scope != null; scope = scope.outer) {
      if (scope.variables.containsKey(name)) {
        return scope.variables.get(name);
      }
    }
    if (RESERVED.contains(name)) {
      throw TemplateException.unsupported(name);
    }
    return new Undefined(name);
  }

  void set(String name, Object value) {
    variables.put(name, value);
  }
}
