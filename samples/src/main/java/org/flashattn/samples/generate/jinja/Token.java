package org.flashattn.samples.generate.jinja;

import java.util.List;

/** A piece of a template. A string's text has lost its quotes and escapes. */
record Token(Kind kind, String text, int line) {
  enum Kind {
    TEXT,
    NAME,
    STRING,
    NUMBER,
    /** An operator, a bracket, or the start or end of a tag. */
    SYMBOL,
    END
  }

  /** Whether this is one of those keywords or symbols. */
  boolean is(String... words) {
    return (kind == Kind.NAME || kind == Kind.SYMBOL) && List.of(words).contains(text);
  }
}
