package org.flashattn.samples.generate.jinja;

import java.util.HashSet;
import java.util.Set;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/**
 * The names that a block's own statements use. If the first use of a name is an assignment outside
 * any {@code if}, and no block around uses it, Jinja2 hides the caller's variable of that name from
 * the block's start: an earlier loop or macro then finds it undefined.
 */
final class Names {
  /** Null for the template itself. */
  final Names outer;

  /** How many {@code if}s are open. */
  int conditions;

  private final Set<String> used = new HashSet<>();
  private final Set<String> assignedFirst = new HashSet<>();

  Names(Names outer) {
    this.outer = outer;
  }

  void use(String name) {
    used.add(name);
  }

  void assign(String name) {
    if (used.add(name) && conditions == 0) {
      assignedFirst.add(name);
    }
  }

  /** Returns a scope for one run of the block. */
  Scope enter(Scope around) {
    Scope scope = new Scope(around);
    for (String name : assignedFirst) {
      if (outer == null || !outer.sees(name)) {
        scope.set(name, new Undefined(name));
      }
    }
    return scope;
  }

  private boolean sees(String name) {
    return used.contains(name) || (outer != null && outer.sees(name));
  }
}
