package org.flashattn.samples.generate.jinja;

import java.time.LocalDateTime;
import java.time.format.DateTimeFormatter;
import java.util.Locale;

/** Python's {@code strftime}, in English whatever the locale, for a time without a zone. */
final class Strftime {
  private Strftime() {}

  static String format(String format, LocalDateTime time) {
    return Strings.rewrite(format, "%-?.?", directive -> field(directive, time));
  }

  private static String field(String directive, LocalDateTime time) {
    String pattern =
        switch (directive) {
          case "%Y" -> "uuuu";
          case "%y" -> "uu";
          case "%B" -> "MMMM";
          case "%b" -> "MMM";
          case "%m" -> "MM";
          case "%-m" -> "M";
          case "%d" -> "dd";
          case "%-d" -> "d";
          case "%e" -> "ppd";
          case "%j" -> "DDD";
          case "%A" -> "EEEE";
          case "%a" -> "EEE";
          case "%H" -> "HH";
          case "%-H" -> "H";
          case "%I" -> "hh";
          case "%-I" -> "h";
          case "%M" -> "mm";
          case "%S" -> "ss";
          case "%p" -> "a";
          case "%F" -> "uuuu-MM-dd";
          case "%T" -> "HH:mm:ss";
          case "%z", "%Z" -> "";
          case "%%" -> "%";
          default -> throw TemplateException.unsupported(directive + " in strftime_now");
        };
    return DateTimeFormatter.ofPattern(pattern, Locale.US).format(time);
  }
}
