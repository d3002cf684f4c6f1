package org.flashattn.samples.examples.generate;

import static com.hubspot.jinjava.objects.date.StrftimeFormatter.toDateTimeFormatter;

import com.google.common.base.CharMatcher;
import com.google.common.base.Splitter;
import com.google.common.collect.Lists;
import com.google.gson.FormattingStyle;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonNull;
import com.hubspot.jinjava.el.ext.NamedParameter;
import com.hubspot.jinjava.interpret.JinjavaInterpreter;
import com.hubspot.jinjava.util.ForLoop;
import com.hubspot.jinjava.util.ObjectTruthValue;
import java.time.LocalDateTime;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Stream;
import jinjava.javax.el.ELException;

/** Python's meaning of what chat templates do with values, where Jinjava has Java's or none. */
final class JinjaValues {
  /** Python's None. Null stands for undefined. */
  static final Object NONE = JsonNull.INSTANCE;

  private static final String TESTS = "is ((un)?defined|string|mapping|boolean|true|false|sameas)";
  private static final String FILTERS = "[|](selectattr|rejectattr|first|last)";
  private static final CharMatcher SPACE =
      CharMatcher.whitespace().or(CharMatcher.inRange('\034', '\037'));

  private JinjaValues() {}

  /** Applies an operator, test, filter or method, which is known by its name and argument count. */
  static Object apply(String name, Object self, Object[] args) {
    JinjavaInterpreter in = JinjavaInterpreter.getCurrent();
    Object arg = args.length > 0 ? args[0] : null;
    boolean hasNames = Stream.of(args).anyMatch(NamedParameter.class::isInstance);
    require(!hasNames || name.equals("|tojson"), name + " with a named argument");
    require(self != null || !name.matches("[.\\[].*|.tojson"), name + " on an undefined value");
    if (name.matches(TESTS)) {
      return in.getContext().getExpTest(name.substring(3)).evaluate(self, in, args);
    } else if (name.matches(FILTERS)) {
      return in.getContext().getFilter(name.substring(1)).filter(items(self), in, args, Map.of());
    }
    CharMatcher edge =
        name.endsWith("strip") && arg != null ? CharMatcher.anyOf(string(arg)) : SPACE;
    return switch (name + "/" + args.length) {
      case "not/0" -> !isTrue(self);
      case "==/1" -> equal(self, arg);
      case "!=/1" -> !equal(self, arg);
      case "in/1" -> contains(arg, self);
      case "not in/1" -> !contains(arg, self);
      case "+/1" -> add(self, arg);
      case "~/1" -> text(self) + text(arg);
      case "[]/1" -> self instanceof ForLoop ? in.resolveProperty(self, text(arg)) : at(self, arg);
      case "[:]/3" -> slice(self, args);
      case "is none/1" -> NONE.equals(self);
      case "is iterable/1", "is sequence/1" ->
          !(NONE.equals(self) || self instanceof Number || self instanceof Boolean);
      case "|default/1" -> self == null ? arg : self;
      case "|default/2" -> self == null || (isTrue(args[1]) && !isTrue(self)) ? arg : self;
      case "|int/0" -> in.getContext().getFilter("int").filter(self, in);
      case "|join/0", "|join/1" ->
          String.join(text(arg), Lists.transform(items(self), JinjaValues::text));
      case "|length/0" -> items(self).size();
      case "|list/0" -> items(self);
      case "|string/0" -> text(self);
      case "|tojson/0", "|tojson/1" -> json(self, (NamedParameter) arg);
      case "|upper/0", ".upper/0" -> text(self).toUpperCase(Locale.ROOT);
      case "|lower/0", ".lower/0" -> text(self).toLowerCase(Locale.ROOT);
      case "|capitalize/0", ".capitalize/0" ->
          in.getContext().getFilter("capitalize").filter(text(self).toLowerCase(Locale.ROOT), in);
      case "|replace/2", ".replace/2" -> text(self).replace(string(arg), string(args[1]));
      case "|trim/0", ".strip/0", ".strip/1" -> edge.trimFrom(text(self));
      case ".lstrip/0", ".lstrip/1" -> edge.trimLeadingFrom(string(self));
      case ".rstrip/0", ".rstrip/1" -> edge.trimTrailingFrom(string(self));
      case ".startswith/1" -> string(self).startsWith(string(arg));
      case ".endswith/1" -> string(self).endsWith(string(arg));
      case ".split/1" -> Splitter.on(string(arg)).splitToList(string(self));
      case ".get/1" -> Objects.requireNonNullElse(at(as(Map.class, self), arg), NONE);
      case ".get/2" -> contains(as(Map.class, self), arg) ? at(self, arg) : args[1];
      case ".strftime/1" -> {
        require(text(arg).matches("([^%]*%([aAbBdHIjmMpSyY%]|-[dHImMS]))+[^%]*"), text(arg));
        yield ((LocalDateTime) self).format(toDateTimeFormatter(text(arg)).withLocale(Locale.US));
      }
      case "|raise/0" -> throw new ELException(text(self));
      default -> throw new ELException(name + " is not supported, or not with these arguments");
    };
  }

  static String text(Object value) {
    if (value instanceof Boolean || NONE.equals(value)) {
      return NONE.equals(value) ? "None" : isTrue(value) ? "True" : "False";
    }
    return value == null ? "" : value instanceof Number ? "" + integer(value) : string(value);
  }

  static List<?> items(Object value) {
    if (value instanceof String text) {
      return text.codePoints().mapToObj(Character::toString).toList();
    } else if (value instanceof Map<?, ?> map) {
      return List.copyOf(map.keySet());
    }
    return value == null ? List.of() : as(List.class, value);
  }

  static void require(boolean isSupported, String what) {
    if (!isSupported) {
      throw new ELException(what + " is not supported");
    }
  }

  private static boolean isTrue(Object value) {
    return value instanceof String text
        ? !text.isEmpty()
        : !NONE.equals(value) && ObjectTruthValue.evaluate(value);
  }

  private static boolean equal(Object a, Object b) {
    return (a instanceof Number && b instanceof Number)
        ? integer(a) == integer(b)
        : Objects.equals(a, b);
  }

  private static Object add(Object a, Object b) {
    if (a instanceof List<?> list) {
      return Stream.concat(list.stream(), items(as(List.class, b)).stream()).toList();
    }
    return a instanceof Number ? Math.addExact(integer(a), integer(b)) : string(a) + string(b);
  }

  private static boolean contains(Object whole, Object part) {
    return whole instanceof String text
        ? text.contains(string(part))
        : items(whole).stream().anyMatch(item -> equal(item, part));
  }

  private static Object at(Object self, Object key) {
    if (self instanceof Map<?, ?> map) {
      return map.get(text(key));
    }
    List<?> items = key instanceof Number && !NONE.equals(self) ? items(self) : List.of();
    int index = key instanceof Number ? position(key, items.size()) : -1;
    return index >= 0 && index < items.size() ? items.get(index) : null;
  }

  private static Object slice(Object self, Object[] bounds) {
    boolean isReversal = bounds[0] == null && bounds[1] == null && equal(bounds[2], -1);
    require(isReversal || bounds[2] == null, "a slice with a step, other than [::-1],");
    List<?> items = isReversal ? Lists.reverse(items(self)) : items(self);
    int size = items.size();
    int end = bounds[1] == null ? size : Math.max(0, Math.min(position(bounds[1], size), size));
    int start = bounds[0] == null ? 0 : Math.max(0, Math.min(position(bounds[0], size), end));
    List<?> part = items.subList(start, end);
    return self instanceof String ? apply("|join", part, new Object[0]) : part;
  }

  private static int position(Object index, int size) {
    return integer(index) < 0 ? integer(index) + size : integer(index);
  }

  private static String json(Object value, NamedParameter option) {
    FormattingStyle style = FormattingStyle.COMPACT.withSpaceAfterSeparators(true);
    if (option != null && option.getName().equals("indent")) {
      style = FormattingStyle.PRETTY.withIndent(" ".repeat(integer(option.getValue())));
    } else if (option != null) {
      boolean isDefault = option.getName().equals("ensure_ascii") && !isTrue(option.getValue());
      require(isDefault, "|tojson with " + option.getName());
    }
    GsonBuilder gson = new GsonBuilder().disableHtmlEscaping().serializeNulls();
    String json = gson.setFormattingStyle(style).create().toJson(value);
    require(!json.matches("(?s).*\\\\u202[89].*"), "|tojson on U+2028 or U+2029"); // Gson escapes.
    return json;
  }

  private static String string(Object value) {
    return as(String.class, value);
  }

  private static int integer(Object value) {
    require(!(value instanceof Double), "a float");
    return Math.toIntExact(as(Number.class, value).longValue());
  }

  private static <T> T as(Class<T> type, Object value) {
    if (!type.isInstance(value)) {
      Object found = value == null ? "undefined" : NONE.equals(value) ? "none" : value;
      throw new ELException("expected a " + type.getSimpleName() + ", found " + found);
    }
    return type.cast(value);
  }
}
