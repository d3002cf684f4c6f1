package org.flashattn.samples.generate.jinja;

import java.util.Iterator;
import java.util.List;

/** Python's format strings, without widths, flags and conversions. */
final class Formats {
  private Formats() {}

  static String percent(String format, List<Object> values) {
    Iterator<Object> rest = values.iterator();
    String result =
        Strings.rewrite(
            format,
            "%[^%a-zA-Z]*[%a-zA-Z]?",
            field ->
                switch (field) {
                  case "%%" -> "%";
                  case "%s" -> Printing.text(next(rest));
                  case "%d" -> Long.toString(Values.integer(next(rest)));
                  default -> throw TemplateException.unsupported("the format " + field);
                });
    if (rest.hasNext()) {
      throw new TemplateException("a format has more values than fields");
    }
    return result;
  }

  static String braces(String format, Arguments arguments) {
    Iterator<Object> rest = arguments.positional().iterator();
    return Strings.rewrite(
        format,
        "\\{\\{|}}|\\{[^{}]*}|[{}]",
        field -> {
          String key = field.replaceAll("[{}]", "");
          if (field.equals("{{") || field.equals("}}")) {
            return field.substring(1);
          } else if (field.equals("{}")) {
            return Printing.text(next(rest));
          } else if (key.matches("\\d{1,9}")) {
            return Printing.text(arguments.get(Integer.parseInt(key)));
          } else if (arguments.named().containsKey(key)) {
            return Printing.text(arguments.named().get(key));
          }
          throw TemplateException.unsupported("the format " + field);
        });
  }

  private static Object next(Iterator<Object> values) {
    if (!values.hasNext()) {
      throw new TemplateException("a format has more fields than values");
    }
    return values.next();
  }
}
