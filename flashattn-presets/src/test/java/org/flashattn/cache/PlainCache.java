package org.flashattn.cache;

import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.KvCache;

/**
 * A slow, obvious model of {@link KvCache}. A sequence is a list of tokens and a list of pages, and
 * a page is in use while some sequence lists it.
 */
final class PlainCache<S, T> {
  private final int pages;
  private final int pageSize;
  private final Map<S, List<T>> tokens = new HashMap<>();
  private Map<S, List<Object>> tables = new HashMap<>();

  PlainCache(int pages, int pageSize) {
    this.pages = pages;
    this.pageSize = pageSize;
  }

  List<T> tokens(S sequence) {
    return tokens.get(sequence);
  }

  void add(S sequence) {
    tokens.put(sequence, new ArrayList<>());
    tables.put(sequence, List.of());
  }

  void fork(S parent, S child) {
    tokens.put(child, new ArrayList<>(tokens(parent)));
    tables.put(child, tables.get(parent));
  }

  void truncate(S sequence, int length) {
    tokens(sequence).subList(length, tokens(sequence).size()).clear();
    tables.put(sequence, tables.get(sequence).subList(0, (length + pageSize - 1) / pageSize));
  }

  void free(S sequence) {
    tokens.remove(sequence);
    tables.remove(sequence);
  }

  int freePages() {
    return freePages(tables);
  }

  boolean fits(List<S> sequences, int... counts) {
    return freePages(tablesAfter(sequences, counts)) >= 0;
  }

  /** Takes the pages. The caller adds the tokens. */
  void reserve(List<S> sequences, int... counts) {
    tables = tablesAfter(sequences, counts);
  }

  private Map<S, List<Object>> tablesAfter(List<S> sequences, int... counts) {
    Map<S, List<Object>> after = new HashMap<>(tables);
    for (int i = 0; i < counts.length; i++) {
      List<Object> table = new ArrayList<>(after.remove(sequences.get(i)));
      int length = tokens(sequences.get(i)).size();
      for (int place = length; place < length + counts[i]; place++) {
        int index = place / pageSize;
        if (index == table.size()) {
          table.add(new Object());
        } else if (place == length && isListed(table.get(index), after.values())) {
          table.set(index, new Object());
        }
      }
      after.put(sequences.get(i), table);
    }
    return after;
  }

  private static boolean isListed(Object page, Collection<List<Object>> tables) {
    return tables.stream().anyMatch(table -> table.contains(page));
  }

  private int freePages(Map<S, List<Object>> of) {
    return pages - (int) of.values().stream().flatMap(List::stream).distinct().count();
  }
}
