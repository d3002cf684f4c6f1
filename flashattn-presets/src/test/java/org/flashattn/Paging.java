package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;

/** A paged problem's shuffled pages. Two are free, and each row of the table has a spare entry. */
final class Paging {
  final int pages;
  final int width;
  private final Problem problem;
  private final int pageSize;
  private final int[] table;

  Paging(Problem problem) {
    this.problem = problem;
    pageSize = problem.keys.pageSize();
    int[] counts =
        Arrays.stream(problem.keys.lengths()).map(n -> (n + pageSize - 1) / pageSize).toArray();
    pages = Arrays.stream(counts).sum() + 2;
    width = Arrays.stream(counts).max().orElse(0) + 1;
    List<Integer> order = new ArrayList<>(IntStream.range(0, pages).boxed().toList());
    Collections.shuffle(order, new Random(pages));
    Iterator<Integer> free = order.iterator();
    table = new int[counts.length * width];
    for (int at = 0; at < table.length; at++) {
      table[at] = at % width < counts[at / width] ? free.next() : -1;
    }
  }

  /** Where a token is, counted through all pages. */
  int slot(int sequence, int token) {
    return table[sequence * width + token / pageSize] * pageSize + token % pageSize;
  }

  /** The table, with -1 also for the pages that lie wholly left of what any query sees. */
  int[] table() {
    int[] entries = table.clone();
    for (int b = 0; b < problem.batch(); b++) {
      int firstSeen =
          problem.window().keysSeenFrom(problem.diagonalOf(b), width * pageSize).first();
      for (int i = 0; i < width && (i + 1L) * pageSize <= firstSeen; i++) {
        entries[b * width + i] = -1;
      }
    }
    return entries;
  }
}
