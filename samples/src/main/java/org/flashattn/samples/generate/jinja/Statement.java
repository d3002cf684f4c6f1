package org.flashattn.samples.generate.jinja;

/** A parsed statement, or a run of them. */
interface Statement {
  /** Where the innermost loop goes next. */
  enum Flow {
    ON,
    CONTINUE,
    BREAK
  }

  Flow run(Scope scope, StringBuilder out);

  default String capture(Scope scope) {
    StringBuilder out = new StringBuilder();
    run(scope, out);
    return out.toString();
  }
}
