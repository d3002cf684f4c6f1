package org.flashattn.samples.generate.jinja;

import java.time.LocalDateTime;
import java.util.List;
import java.util.Map;
import org.flashattn.samples.generate.jinja.Values.Namespace;
import org.flashattn.samples.generate.jinja.Values.View;

/** The functions that transformers gives a template. */
final class Globals {
  /** The limit of Jinja2's sandbox. */
  private static final int MAX_RANGE = 100_000;

  private Globals() {}

  static Scope scope(LocalDateTime now) {
    Map<String, Routine> functions =
        Map.of(
            "range", Globals::range,
            "dict", Globals::dict,
            "namespace", arguments -> new Namespace(dict(arguments)),
            "strftime_now", arguments -> Strftime.format(arguments.bind("format").text(0), now),
            "raise_exception", Globals::raise);
    Scope scope = new Scope(null);
    functions.forEach(scope::set);
    return scope;
  }

  private static View range(Arguments arguments) {
    Arguments given = arguments.bind("start", "stop", "step");
    long start = given.has(1) ? Values.integer(given.get(0)) : 0;
    long stop = Values.integer(given.get(given.has(1) ? 1 : 0));
    long step = given.integer(2, 1);
    if (step == 0) {
      throw new TemplateException("a range's step is 0");
    }
    List<Object> items =
        Members.range(start, stop, step).limit(MAX_RANGE + 1).<Object>mapToObj(i -> i).toList();
    if (items.size() > MAX_RANGE) {
      throw new TemplateException("a range has more than " + MAX_RANGE + " items");
    }
    return new View("range", items);
  }

  private static Dict dict(Arguments arguments) {
    Object source =
        new Arguments(arguments.name(), arguments.positional(), Map.of())
            .bind("items")
            .get(0, List.of());
    Dict result = Dict.of(source instanceof Dict dict ? dict.items() : Values.list(source));
    arguments.named().forEach(result::put);
    return result;
  }

  private static Object raise(Arguments arguments) {
    throw new TemplateException(Printing.text(arguments.bind("message").get(0)));
  }
}
