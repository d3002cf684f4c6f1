package org.flashattn.samples.generate.jinja;

import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import org.flashattn.samples.generate.jinja.Values.Undefined;

/** The variable {@code loop}. It looks ahead only when asked, as a loop's test may read state. */
final class Loop {
  private final Iterator<Object> rest;
  private final List<Object> items = new ArrayList<>();
  private int index = -1;

  Loop(Iterator<Object> items) {
    rest = items;
  }

  boolean hasNext() {
    return reach(index + 2) > index + 1;
  }

  Object next() {
    return items.get(++index);
  }

  Object attribute(String name) {
    return switch (name) {
      case "index" -> index + 1L;
      case "index0" -> (long) index;
      case "length" -> reach(Integer.MAX_VALUE);
      case "revindex" -> reach(Integer.MAX_VALUE) - index;
      case "revindex0" -> reach(Integer.MAX_VALUE) - index - 1;
      case "first" -> index == 0;
      case "last" -> !hasNext();
      case "previtem" -> index > 0 ? items.get(index - 1) : new Undefined("loop.previtem");
      case "nextitem" -> hasNext() ? items.get(index + 1) : new Undefined("loop.nextitem");
      case "cycle" -> (Routine) values -> values.get(index % values.positional().size());
      case "changed", "depth", "depth0" -> throw TemplateException.unsupported("loop." + name);
      default -> new Undefined("loop." + name);
    };
  }

  /** Reads until it has {@code count} items or all, and returns how many it has. */
  private long reach(int count) {
    while (items.size() < count && rest.hasNext()) {
      items.add(rest.next());
    }
    return items.size();
  }
}
