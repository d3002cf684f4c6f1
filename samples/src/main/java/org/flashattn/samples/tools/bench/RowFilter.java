package org.flashattn.samples.tools.bench;

import java.util.List;
import java.util.function.Predicate;
import java.util.regex.Pattern;
import java.util.regex.PatternSyntaxException;

/** Chooses rows by group, by part of the name, or by a regular expression. */
final class RowFilter {
  private RowFilter() {}

  /** Returns the rows that match any filter, or all of them if there is no filter. */
  static List<Row> select(List<Row> rows, List<String> filters) {
    Predicate<Row> any = row -> filters.isEmpty();
    for (String filter : filters) {
      Predicate<Row> matcher = matcher(filter, rows);
      if (rows.stream().noneMatch(matcher)) {
        throw new IllegalArgumentException("no row matches '" + filter + "'; see --list");
      }
      any = any.or(matcher);
    }
    return rows.stream().filter(any).toList();
  }

  private static Predicate<Row> matcher(String filter, List<Row> rows) {
    Predicate<Row> inGroup = row -> row.group().equals(filter);
    if (rows.stream().anyMatch(inGroup)) {
      return inGroup;
    }
    try {
      Pattern pattern = Pattern.compile(filter);
      return row -> row.name().contains(filter) || pattern.matcher(row.name()).find();
    } catch (PatternSyntaxException e) {
      return row -> row.name().contains(filter);
    }
  }
}
