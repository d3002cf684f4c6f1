package org.flashattn.samples.generate.jinja;

import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Spliterator;
import java.util.Spliterators;
import java.util.stream.Stream;
import java.util.stream.StreamSupport;
import org.flashattn.samples.cli.Text;

/**
 * Python's types, and the conversions between them. A value is a String, Boolean, Long, Double,
 * List, {@link Dict}, {@link Routine} or {@link Loop}, or has one of the types here.
 */
final class Values {
  private Values() {}

  enum None {
    NONE
  }

  /** Empty when printed or looped over, and an error in most other uses. */
  record Undefined(String name) {}

  record Tuple(List<Object> items) {}

  /** A range, or a dictionary's keys, values or items. It cannot be printed or compared. */
  record View(String type, List<Object> items) {}

  /** What map and select return. It is true even if empty, and yields each item once. */
  record Generator(Iterator<Object> items) {}

  /** What the filter safe returns. A string that is added to it is escaped for HTML. */
  record Safe(String text) {}

  static final class Namespace {
    final Dict fields;

    Namespace(Dict fields) {
      this.fields = fields;
    }
  }

  /** Converts a caller's variable. */
  static Object of(Object value) {
    if (value instanceof Map<?, ?> map) {
      Dict dict = new Dict();
      map.forEach((key, item) -> dict.put(key, of(item)));
      return dict;
    } else if (value instanceof List<?> list) {
      return list.stream().map(Values::of).toList();
    }
    return value == null ? None.NONE : value;
  }

  static boolean isTrue(Object value) {
    if (isNumber(value)) {
      return number(value).doubleValue() != 0;
    }
    return hasLength(value) ? length(value) > 0 : !(value instanceof None);
  }

  static boolean isNumber(Object value) {
    return value instanceof Number || value instanceof Boolean;
  }

  static Number number(Object value) {
    if (value instanceof Boolean flag) {
      return flag ? 1L : 0L;
    } else if (value instanceof Number number) {
      return number;
    }
    throw mismatch(value, "a number");
  }

  static long integer(Object value) {
    if (!isNumber(value) || value instanceof Double) {
      throw mismatch(value, "an integer");
    }
    return number(value).longValue();
  }

  static String string(Object value) {
    if (value instanceof String text) {
      return text;
    }
    throw mismatch(value, "a plain string");
  }

  static Dict dict(Object value) {
    if (value instanceof Dict dict) {
      return dict;
    }
    throw mismatch(value, "a dictionary");
  }

  static Routine routine(Object value) {
    if (value instanceof Routine routine) {
      return routine;
    }
    throw mismatch(value, "something to call");
  }

  /** Returns a safe string as a plain one, and anything else as it is. */
  static Object plain(Object value) {
    return value instanceof Safe safe ? safe.text() : value;
  }

  static boolean hasLength(Object value) {
    return Stream.of(
            String.class,
            Safe.class,
            List.class,
            Tuple.class,
            Dict.class,
            View.class,
            Undefined.class)
        .anyMatch(type -> type.isInstance(value));
  }

  static long length(Object value) {
    if (plain(value) instanceof String text) {
      return text.codePointCount(0, text.length());
    } else if (!hasLength(value)) {
      throw mismatch(value, "something with a length");
    }
    return list(value).size();
  }

  /** Returns what a loop over the value would see. */
  static List<Object> list(Object value) {
    if (value instanceof List<?> list) {
      return Collections.unmodifiableList(list);
    } else if (value instanceof Tuple tuple) {
      return tuple.items();
    } else if (value instanceof View view) {
      return view.items();
    } else if (value instanceof Dict dict) {
      return dict.keys();
    } else if (value instanceof Generator) {
      return stream(value).toList();
    } else if (value instanceof Undefined) {
      return List.of();
    } else if (plain(value) instanceof String text) {
      return text.codePoints().<Object>mapToObj(Character::toString).toList();
    }
    throw mismatch(value, "something to loop over");
  }

  /** As {@link #list}, but takes no more from a generator than is asked for. */
  static Stream<Object> stream(Object value) {
    return value instanceof Generator generator
        ? StreamSupport.stream(
            Spliterators.spliteratorUnknownSize(generator.items(), Spliterator.ORDERED), false)
        : list(value).stream();
  }

  static List<Object> unpack(Object value, int count) {
    List<Object> items = list(value);
    if (items.size() != count) {
      throw new TemplateException(
          "cannot unpack " + Text.count(items.size(), "value") + " into " + count);
    }
    return items;
  }

  static TemplateException mismatch(Object value, String expected) {
    return new TemplateException(
        value instanceof Undefined undefined
            ? undefined.name() + " is undefined"
            : "found " + type(value) + "; expected " + expected);
  }

  /** Names a value's type for a message. */
  static String type(Object value) {
    if (value instanceof View view) {
      return view.type();
    } else if (value instanceof List) {
      return "list";
    } else if (value instanceof Routine) {
      return "function";
    }
    String name = value.getClass().getSimpleName().toLowerCase(Locale.ROOT);
    return Map.of("long", "integer", "double", "float", "safe", "safe string")
        .getOrDefault(name, name);
  }
}
