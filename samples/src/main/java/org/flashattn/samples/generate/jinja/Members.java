package org.flashattn.samples.generate.jinja;

import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.function.LongUnaryOperator;
import java.util.stream.Collectors;
import java.util.stream.LongStream;
import org.flashattn.samples.generate.jinja.Values.Namespace;
import org.flashattn.samples.generate.jinja.Values.None;
import org.flashattn.samples.generate.jinja.Values.Tuple;
import org.flashattn.samples.generate.jinja.Values.Undefined;
import org.flashattn.samples.generate.jinja.Values.View;

/** Attributes, subscripts and slices. A dot prefers a method, and brackets prefer an item. */
final class Members {
  /** The sandbox of transformers hides the methods that change a dictionary. */
  private static final Set<String> HIDDEN =
      Set.of("clear", "pop", "popitem", "setdefault", "update");

  private Members() {}

  static Object attribute(Object owner, String name) {
    return builtIn(owner, name)
        .or(() -> element(owner, name))
        .orElseGet(() -> missing(owner, name));
  }

  static Object item(Object owner, Object key) {
    return element(owner, key)
        .or(() -> key instanceof String name ? builtIn(owner, name) : Optional.empty())
        .orElseGet(() -> missing(owner, key));
  }

  /** Follows a filter's {@code attribute}, such as "function.name". */
  static Object path(Object owner, Object path) {
    if (!(path instanceof String dotted)) {
      return item(owner, path);
    }
    Object value = owner;
    for (String part : dotted.split("\\.", -1)) {
      value = item(value, part.matches("\\d{1,18}") ? Long.valueOf(part) : part);
    }
    return value;
  }

  static Object slice(Object sequence, Arguments parts) {
    Arguments bounds = parts.bind("start", "stop", "step");
    long step = bounds.integer(2, 1);
    if (step == 0) {
      throw new TemplateException("a slice's step is 0");
    }
    List<Object> items = Values.list(sequence);
    long low = step > 0 ? 0 : -1;
    long high = items.size() + low;
    LongUnaryOperator clip = i -> Math.max(low, Math.min(high, i < 0 ? i + items.size() : i));
    long start = clip.applyAsLong(bounds.integer(0, step > 0 ? Long.MIN_VALUE : Long.MAX_VALUE));
    long stop = clip.applyAsLong(bounds.integer(1, step > 0 ? Long.MAX_VALUE : Long.MIN_VALUE));
    return like(sequence, range(start, stop, step).mapToObj(i -> items.get((int) i)).toList());
  }

  static LongStream range(long start, long stop, long step) {
    return LongStream.iterate(
        start, i -> step > 0 ? i < stop : i > stop, i -> Math.addExact(i, step));
  }

  /** Makes a string, a list or a tuple, whichever {@code model} is. */
  static Object like(Object model, List<Object> items) {
    if (model instanceof String) {
      return items.stream().map(Values::string).collect(Collectors.joining());
    } else if (model instanceof Tuple) {
      return new Tuple(items);
    } else if (model instanceof List) {
      return items;
    }
    throw Values.mismatch(model, "a plain string, a list or a tuple");
  }

  private static Optional<Object> element(Object owner, Object key) {
    if (owner instanceof Dict dict) {
      return dict.find(key);
    } else if (isIndexed(owner) && (key instanceof Long || key instanceof Boolean)) {
      List<Object> items = Values.list(owner);
      long index = Values.integer(key) + (Values.integer(key) < 0 ? items.size() : 0);
      return index >= 0 && index < items.size()
          ? Optional.of(items.get((int) index))
          : Optional.empty();
    }
    return Optional.empty();
  }

  private static Optional<Object> builtIn(Object owner, String name) {
    if (owner instanceof Namespace namespace) {
      return namespace.fields.find(name);
    } else if (owner instanceof Loop loop) {
      return Optional.of(loop.attribute(name));
    } else if (owner instanceof String text && StringMethods.NAMES.contains(name)) {
      return Optional.of((Routine) arguments -> StringMethods.call(text, name, arguments));
    } else if (owner instanceof Dict && HIDDEN.contains(name)) {
      return Optional.of(missing(owner, name));
    } else if (owner instanceof Dict dict) {
      return Optional.ofNullable(method(dict, name));
    } else if (isIndexed(owner) && List.of("copy", "count", "index").contains(name)) {
      throw TemplateException.unsupported(Values.type(owner) + "." + name);
    }
    return Optional.empty();
  }

  /** Returns null if a dictionary has no such method. */
  private static Routine method(Dict dict, String name) {
    return switch (name) {
      case "keys" -> arguments -> arguments.none(new View("dict_keys", dict.keys()));
      case "values" -> arguments -> arguments.none(new View("dict_values", dict.values()));
      case "items" -> arguments -> arguments.none(new View("dict_items", dict.items()));
      case "get" ->
          arguments -> {
            Arguments given = arguments.bind("key", "default");
            return dict.find(given.get(0)).orElse(given.get(1, None.NONE));
          };
      case "copy", "fromkeys" -> throw TemplateException.unsupported("dict." + name);
      default -> null;
    };
  }

  /** A member is undefined only if all that Python gives the type is known here. */
  private static Undefined missing(Object owner, Object key) {
    if (owner instanceof Undefined) {
      throw Values.mismatch(owner, "a value");
    }
    String name =
        Values.type(owner)
            + (key instanceof String ? "." + key : "[" + Printing.literal(key) + "]");
    if (isIndexed(owner)
        || owner instanceof Dict
        || owner instanceof Namespace
        || owner instanceof None) {
      return new Undefined(name);
    }
    throw TemplateException.unsupported(name);
  }

  private static boolean isIndexed(Object value) {
    return value instanceof String || value instanceof List || value instanceof Tuple;
  }
}
