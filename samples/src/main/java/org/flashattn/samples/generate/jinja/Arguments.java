package org.flashattn.samples.generate.jinja;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.generate.jinja.Values.None;

/** The arguments of a call to what is called {@code name}. */
record Arguments(String name, List<Object> positional, Map<String, Object> named) {
  /** Puts the arguments in the order of the parameters, and refuses any that fits none. */
  Arguments bind(String... parameters) {
    if (positional.size() > parameters.length) {
      throw new TemplateException(
          "%s takes at most %s here".formatted(name, Text.count(parameters.length, "argument")));
    }
    Object[] values = Arrays.copyOf(positional.toArray(), parameters.length);
    named.forEach(
        (key, value) -> {
          int index = List.of(parameters).indexOf(key);
          if (index < positional.size()) {
            throw new TemplateException(name + " cannot take the argument " + key + " here");
          }
          values[index] = value;
        });
    return new Arguments(name, Arrays.asList(values), Map.of());
  }

  /** Returns {@code result} after checking that there are no arguments. */
  Object none(Object result) {
    bind();
    return result;
  }

  Object only() {
    return bind("value").get(0);
  }

  boolean has(int index) {
    return index < positional.size() && positional.get(index) != null;
  }

  Object get(int index) {
    if (!has(index)) {
      throw new TemplateException(name + " lacks argument " + (index + 1));
    }
    return positional.get(index);
  }

  Object get(int index, Object fallback) {
    return has(index) ? get(index) : fallback;
  }

  /** Returns an argument that is there and is not none. */
  Optional<Object> find(int index) {
    return Optional.of(get(index, None.NONE)).filter(value -> !(value instanceof None));
  }

  String text(int index) {
    return Values.string(get(index));
  }

  long integer(int index, long fallback) {
    return find(index).map(Values::integer).orElse(fallback);
  }

  boolean flag(int index) {
    return Values.isTrue(get(index, false));
  }

  /** Returns the arguments for the filter or test that the one at {@code index} names. */
  Arguments after(int index) {
    return new Arguments(text(index), positional.subList(index + 1, positional.size()), named);
  }
}
