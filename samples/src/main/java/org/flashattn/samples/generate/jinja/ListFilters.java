package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.function.Function;
import java.util.function.Predicate;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.flashattn.samples.generate.jinja.Values.Generator;
import org.flashattn.samples.generate.jinja.Values.Safe;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** Jinja2's filters of collections. */
final class ListFilters {
  private ListFilters() {}

  static Object apply(Object value, Arguments arguments) {
    String name = arguments.name();
    return switch (name) {
      case "length", "count" -> arguments.none(Values.length(value));
      case "list" -> arguments.none(Values.list(value));
      case "first" -> arguments.none(first(Values.stream(value)));
      case "last" -> arguments.none(first(reversed(value).stream()));
      case "reverse" -> arguments.none(reverse(value));
      case "items" ->
          arguments.none(
              generator(
                  value instanceof Undefined ? Stream.of() : Values.dict(value).items().stream()));
      case "join" -> {
        Arguments given = arguments.bind("d", "attribute");
        yield Values.stream(value)
            .map(getter(given.find(1)))
            .map(Printing::text)
            .collect(Collectors.joining(Printing.text(given.get(0, ""))));
      }
      case "sum" -> {
        Arguments given = arguments.bind("attribute", "start");
        yield Values.stream(value)
            .map(getter(given.find(0)))
            .reduce(given.get(1, 0L), (a, b) -> Arithmetic.apply("+", a, b));
      }
      case "map" -> generator(itemsOrNone(value).map(mapping(arguments)));
      case "select", "reject", "selectattr", "rejectattr" ->
          generator(itemsOrNone(value).filter(selection(arguments)));
      case "sort" -> {
        Arguments given = arguments.bind("reverse", "case_sensitive", "attribute");
        yield Values.stream(value)
            .sorted(order(key(given.find(2), given.flag(1)), given.flag(0)))
            .toList();
      }
      case "dictsort" -> {
        Arguments given = arguments.bind("case_sensitive", "by", "reverse");
        long part = List.<Object>of("key", "value").indexOf(given.get(1, "key"));
        if (part < 0) {
          throw new TemplateException("dictsort sorts by key or by value");
        }
        yield Values.dict(value).items().stream()
            .sorted(order(key(Optional.of(part), given.flag(0)), given.flag(2)))
            .toList();
      }
      case "min", "max" -> {
        Arguments given = arguments.bind("case_sensitive", "attribute");
        yield first(
            Values.stream(value)
                .sorted(order(key(given.find(1), given.flag(0)), name.equals("max"))));
      }
      case "unique" -> {
        Arguments given = arguments.bind("case_sensitive", "attribute");
        Function<Object, Object> key = key(given.find(1), given.flag(0));
        Dict firsts = new Dict();
        for (Object item : Values.list(value)) {
          firsts.put(key.apply(item), firsts.find(key.apply(item)).orElse(item));
        }
        yield generator(firsts.values().stream());
      }
      default -> throw TemplateException.unsupported("the filter " + name);
    };
  }

  private static Object first(Stream<Object> items) {
    return items.findFirst().orElse(new Undefined("an item of an empty sequence"));
  }

  private static Object reverse(Object value) {
    if (value instanceof String text) {
      return Strings.reverse(text);
    }
    return value instanceof Generator ? reversed(value) : generator(reversed(value).stream());
  }

  private static List<Object> reversed(Object value) {
    if (value instanceof Safe) {
      throw Values.mismatch(value, "a plain string");
    }
    List<Object> items = new ArrayList<>(Values.list(value));
    Collections.reverse(items);
    return items;
  }

  private static Generator generator(Stream<Object> items) {
    return new Generator(items.iterator());
  }

  private static Stream<Object> itemsOrNone(Object value) {
    return Values.isTrue(value) ? Values.stream(value) : Stream.of();
  }

  private static Function<Object, Object> mapping(Arguments arguments) {
    if (arguments.has(0)) {
      return item -> Filters.apply(item, arguments.after(0));
    }
    Arguments given = arguments.bind("attribute", "default");
    return item -> {
      Object member = Members.path(item, given.get(0));
      return member instanceof Undefined ? given.find(1).orElse(member) : member;
    };
  }

  private static Predicate<Object> selection(Arguments arguments) {
    int test = arguments.name().endsWith("attr") ? 1 : 0;
    return item -> {
      Object subject = test == 1 ? Members.path(item, arguments.get(0)) : item;
      boolean passes =
          arguments.has(test)
              ? Predicates.test(subject, arguments.after(test))
              : Values.isTrue(subject);
      return passes == arguments.name().startsWith("select");
    };
  }

  private static Function<Object, Object> getter(Optional<Object> attribute) {
    return item -> attribute.map(path -> Members.path(item, path)).orElse(item);
  }

  private static Function<Object, Object> key(Optional<Object> attribute, boolean isCaseSensitive) {
    if (attribute.filter(path -> Printing.text(path).contains(",")).isPresent()) {
      throw TemplateException.unsupported("ordering by several attributes");
    }
    return getter(attribute)
        .andThen(Values::plain)
        .andThen(
            x -> !isCaseSensitive && x instanceof String text ? text.toLowerCase(Locale.ROOT) : x);
  }

  private static Comparator<Object> order(Function<Object, Object> key, boolean isReversed) {
    Comparator<Object> order = Comparator.comparing(key, Comparisons::order);
    return isReversed ? order.reversed() : order;
  }
}
