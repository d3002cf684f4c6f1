package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.generate.jinja.Values.None;
import org.flashattn.samples.generate.jinja.Values.Tuple;

/** The filter {@code tojson} of transformers, which is Python's {@code json.dumps}. */
final class Json {
  private final boolean isAscii;
  private final Optional<String> indent;
  private final String comma;
  private final String colon;
  private final boolean sortsKeys;

  Json(Arguments arguments) {
    Arguments given = arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
    isAscii = given.flag(0);
    indent = given.find(1).map(Filters::indentation);
    List<Object> separators =
        Values.unpack(given.find(2).orElse(List.of(indent.isPresent() ? "," : ", ", ": ")), 2);
    comma = Values.string(separators.get(0));
    colon = Values.string(separators.get(1));
    sortsKeys = given.flag(3);
  }

  String write(Object value) {
    return write(value, indent.isPresent() ? "\n" : "");
  }

  private String write(Object value, String margin) {
    String inner = margin + indent.orElse("");
    List<String> parts = new ArrayList<>();
    if (value instanceof Dict dict) {
      List<Object> keys = new ArrayList<>(dict.keys());
      if (sortsKeys) {
        keys.sort(Comparisons::order);
      }
      for (Object key : keys) {
        String name = Values.plain(key) instanceof String text ? text : scalar(key);
        parts.add(quote(name) + colon + write(dict.find(key).orElseThrow(), inner));
      }
    } else if (value instanceof List || value instanceof Tuple) {
      Values.list(value).forEach(item -> parts.add(write(item, inner)));
    } else {
      return Values.plain(value) instanceof String text ? quote(text) : scalar(value);
    }
    String body = parts.isEmpty() ? "" : inner + String.join(comma + inner, parts) + margin;
    return value instanceof Dict ? "{" + body + "}" : "[" + body + "]";
  }

  private static String scalar(Object value) {
    if (value instanceof None) {
      return "null";
    } else if (!Values.isNumber(value)) {
      throw Values.mismatch(value, "something that JSON can hold");
    }
    return value instanceof Boolean ? value.toString() : Printing.literal(value);
  }

  private String quote(String text) {
    StringBuilder out = new StringBuilder("\"");
    for (int i = 0; i < text.length(); i++) {
      char c = text.charAt(i);
      int simple = "\"\\\n\r\t\b\f".indexOf(c);
      if (simple >= 0) {
        out.append('\\').append("\"\\nrtbf".charAt(simple));
      } else if (c < ' ' || (isAscii && c > '~')) {
        out.append(Text.format("\\u%04x", (int) c));
      } else {
        out.append(c);
      }
    }
    return out.append('"').toString();
  }
}
