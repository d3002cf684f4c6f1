package org.flashattn.samples.generate.jinja;

import java.util.List;
import org.flashattn.samples.generate.jinja.Token.Kind;

/** The parsers' place in a template. */
final class Tokens {
  private final List<Token> tokens;
  private int position;

  Tokens(List<Token> tokens) {
    this.tokens = tokens;
  }

  Token peek() {
    return peek(0);
  }

  Token peek(int ahead) {
    return tokens.get(Math.min(position + ahead, tokens.size() - 1));
  }

  Token next() {
    Token token = peek();
    position++;
    return token;
  }

  boolean at(String... words) {
    return peek().is(words);
  }

  boolean skip(String word) {
    boolean found = at(word);
    position += found ? 1 : 0;
    return found;
  }

  void expect(String word) {
    if (!skip(word)) {
      throw unexpected("'" + word + "'");
    }
  }

  String name() {
    if (peek().kind() != Kind.NAME) {
      throw unexpected("a name");
    }
    return next().text();
  }

  /** Calls {@code item} for each of a list with commas, and moves past the closing bracket. */
  void list(String close, Runnable item) {
    while (!skip(close)) {
      item.run();
      if (!at(close) && !skip(",")) {
        throw unexpected("',' or '" + close + "'");
      }
    }
  }

  TemplateException unexpected(String expected) {
    String found = peek().kind() == Kind.END ? "the end" : "'" + peek().text() + "'";
    return new TemplateException("found " + found + "; expected " + expected).at(peek().line());
  }
}
