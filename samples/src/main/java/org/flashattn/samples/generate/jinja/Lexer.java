package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.flashattn.samples.generate.jinja.Token.Kind;

/** Cuts a template into tokens, and drops white space as trim_blocks and lstrip_blocks do. */
final class Lexer {
  private static final String SPACES = Strings.SPACE + "*";
  private static final Pattern BLANK = Pattern.compile(SPACES);
  private static final Pattern START = Pattern.compile("(\\{[{%#])([-+]?)");
  private static final Pattern PRINT_END = Pattern.compile("-}}" + SPACES + "|}}");
  private static final Pattern BLOCK_END = Pattern.compile(end("%}"));
  private static final Pattern COMMENT_END = Pattern.compile(end("#}"));
  private static final Pattern RAW = Pattern.compile("\\s*raw\\s*(-%}" + SPACES + "|%})");
  private static final Pattern RAW_END = Pattern.compile("\\{%([-+]?)\\s*endraw\\s*" + end("%}"));
  private static final Pattern NAME = Pattern.compile("[\\p{L}_][\\p{L}\\p{Nd}_]*");
  private static final Pattern SYMBOL =
      Pattern.compile("//|\\*\\*|[=!<>]=|[-+*/%~<>=.:|,()\\[\\]{}]");
  private static final Pattern STRING =
      Pattern.compile("(?s)'(?:[^'\\\\]++|\\\\.)*+'|\"(?:[^\"\\\\]++|\\\\.)*+\"");

  /** After a dot it has no fraction, so that a.0.1 is two subscripts. */
  private static final Pattern NUMBER =
      Pattern.compile("(?<=\\.)\\d+|\\d(_?\\d)*(\\.\\d(_?\\d)*)?([eE][-+]?\\d+)?");

  private static final Pattern ESCAPE =
      Pattern.compile("(?s)\\\\([0-7]{1,3}|x\\p{XDigit}{2}|u\\p{XDigit}{4}|U00\\p{XDigit}{6}|.)");

  private final String source;
  private final List<Token> tokens = new ArrayList<>();
  private int position;
  private int line = 1;

  private Lexer(String source) {
    this.source = source;
  }

  /** Every line break becomes a line feed, and the last is dropped. */
  static Tokens read(String source) {
    Lexer lexer = new Lexer(source.replaceAll("\r\n?", "\n").replaceFirst("\n\\z", ""));
    try {
      lexer.readAll();
    } catch (TemplateException e) {
      throw e.at(lexer.line);
    }
    return new Tokens(lexer.tokens);
  }

  private static String end(String mark) {
    return "(?:\\+" + mark + "|-" + mark + SPACES + "|" + mark + "\n?)";
  }

  private void readAll() {
    Matcher start = START.matcher(source);
    while (start.find(position)) {
      String mark = start.group(1);
      addText(start, start.group(2), !mark.equals("{{"));
      if (mark.equals("{#")) {
        moveTo(find(COMMENT_END, "a comment").end());
      } else if (mark.equals("{{")) {
        readTag("{{", PRINT_END, "}}");
      } else if (take(RAW).isPresent()) {
        Matcher end = find(RAW_END, "raw");
        addText(end, end.group(1), true);
      } else {
        readTag("{%", BLOCK_END, "%}");
      }
    }
    add(Kind.TEXT, source.substring(position));
    add(Kind.END, "");
  }

  private void addText(Matcher nextTag, String sign, boolean isBlock) {
    String text = source.substring(position, nextTag.start());
    int lineStart = source.lastIndexOf('\n', nextTag.start() - 1) + 1 - position;
    if (sign.equals("-")) {
      text = Strings.stripEnd(text, Strings::isSpace);
    } else if (sign.isEmpty()
        && isBlock
        && lineStart >= 0
        && BLANK.matcher(text.substring(lineStart)).matches()) {
      text = text.substring(0, lineStart);
    }
    add(Kind.TEXT, text);
    moveTo(nextTag.end());
  }

  private void readTag(String open, Pattern end, String close) {
    add(Kind.SYMBOL, open);
    int braces = 0;
    while (take(BLANK).isPresent() && (braces > 0 || take(end).isEmpty())) {
      Token token =
          token(Kind.NUMBER, NUMBER)
              .or(() -> token(Kind.NAME, NAME))
              .or(() -> token(Kind.STRING, STRING))
              .or(() -> token(Kind.SYMBOL, SYMBOL))
              .orElseThrow(() -> stray(open));
      braces += token.is("{") ? 1 : token.is("}") ? -1 : 0;
      tokens.add(token);
    }
    add(Kind.SYMBOL, close);
  }

  private TemplateException stray(String open) {
    String found =
        position < source.length() ? Character.toString(source.codePointAt(position)) : open;
    boolean opens = List.of(open, "'", "\"").contains(found);
    return new TemplateException(found + (opens ? " is not closed" : " is no part of Jinja"));
  }

  private Optional<Token> token(Kind kind, Pattern pattern) {
    int first = line;
    return take(pattern)
        .map(text -> new Token(kind, kind == Kind.STRING ? unquote(text) : text, first));
  }

  private static String unquote(String literal) {
    return ESCAPE
        .matcher(literal.substring(1, literal.length() - 1))
        .replaceAll(escape -> Matcher.quoteReplacement(unescape(escape.group(1))));
  }

  private static String unescape(String code) {
    char first = code.charAt(0);
    int simple = "abfnrtv\\'\"".indexOf(first);
    if (simple >= 0) {
      return "\007\b\f\n\r\t\013\\'\"".substring(simple, simple + 1);
    } else if (first >= '0' && first <= '7') {
      return Character.toString(Integer.parseInt(code, 8));
    } else if (first > '~' || "NxuU".contains(code)) {
      throw TemplateException.unsupported("the escape \\" + code);
    } else if (code.length() > 1) {
      int point = Integer.parseInt(code.substring(1), 16);
      if (!Character.isValidCodePoint(point) || Character.getType(point) == Character.SURROGATE) {
        throw new TemplateException("\\" + code + " is not a character");
      }
      return Character.toString(point);
    }
    return first == '\n' ? "" : "\\" + code;
  }

  private Matcher find(Pattern end, String what) {
    Matcher matcher = end.matcher(source);
    if (!matcher.find(position)) {
      throw new TemplateException(what + " is not closed");
    }
    return matcher;
  }

  private Optional<String> take(Pattern pattern) {
    Matcher matcher = pattern.matcher(source).region(position, source.length());
    if (!matcher.useTransparentBounds(true).lookingAt()) {
      return Optional.empty();
    }
    moveTo(matcher.end());
    return Optional.of(matcher.group());
  }

  private void moveTo(int end) {
    for (; position < end; position++) {
      line += source.charAt(position) == '\n' ? 1 : 0;
    }
  }

  private void add(Kind kind, String text) {
    tokens.add(new Token(kind, text, line));
  }
}
