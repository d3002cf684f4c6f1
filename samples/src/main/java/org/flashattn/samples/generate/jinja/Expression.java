package org.flashattn.samples.generate.jinja;

/** A parsed expression. */
interface Expression {
  Object evaluate(Scope scope);
}
