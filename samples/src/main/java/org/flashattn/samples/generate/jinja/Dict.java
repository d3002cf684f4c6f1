package org.flashattn.samples.generate.jinja;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.BiFunction;
import org.flashattn.samples.generate.jinja.Values.Tuple;

/** Python's dictionary: it keeps its order, and 1, 1.0 and true are one key. */
final class Dict {
  private final Map<Object, Object> entries = new LinkedHashMap<>();

  static Dict of(List<Object> pairs) {
    Dict dict = new Dict();
    for (Object pair : pairs) {
      List<Object> parts = Values.unpack(pair, 2);
      dict.put(parts.get(0), parts.get(1));
    }
    return dict;
  }

  void put(Object key, Object value) {
    entries.put(stored(key), value);
  }

  Optional<Object> find(Object key) {
    return Optional.ofNullable(entries.get(stored(key)));
  }

  List<Object> keys() {
    return List.copyOf(entries.keySet());
  }

  List<Object> values() {
    return List.copyOf(entries.values());
  }

  List<Object> items() {
    return map((key, value) -> new Tuple(List.of(key, value)));
  }

  <T> List<T> map(BiFunction<Object, Object, T> function) {
    return entries.entrySet().stream().map(x -> function.apply(x.getKey(), x.getValue())).toList();
  }

  private Object stored(Object key) {
    return entries.keySet().stream().filter(x -> Comparisons.equal(x, key)).findFirst().orElse(key);
  }
}
