package org.flashattn;

import java.util.Arrays;
import java.util.stream.IntStream;

/**
 * One sequence's pages in one {@link PagePool}, which alone changes it. Entry n is the page of the
 * tokens from n * page size on, or {@link #GONE} if a window has left them behind.
 */
final class Chain {
  /** Kernels report a page that does not exist, where a stale number would show another's keys. */
  static final int GONE = -1;

  private final int pageSize;
  private int[] pages = new int[0];
  private int count;
  private int start;
  private int length;
  private long edits;

  Chain(int pageSize) {
    this.pageSize = pageSize;
  }

  /** The first token that is still there. */
  int start() {
    return start;
  }

  int length() {
    return length;
  }

  int count() {
    return count;
  }

  /** The pages, in the first {@link #count} entries. For reading only. */
  int[] pages() {
    return pages;
  }

  /** Stays the same for as long as pages are only added at the end. */
  long edits() {
    return edits;
  }

  /** The first entry that is not gone. */
  int firstEntry() {
    return start / pageSize;
  }

  /** Where a token lies, in tokens from the first page's first. */
  long slot(int token) {
    return (long) pages[token / pageSize] * pageSize + token % pageSize;
  }

  /** Those of the tokens from one to before another. */
  long[] slots(int from, int to) {
    return IntStream.range(from, to).mapToLong(this::slot).toArray();
  }

  void setTokens(int start, int length) {
    this.start = start;
    this.length = length;
  }

  void add(int page) {
    if (count == pages.length) {
      pages = Arrays.copyOf(pages, (int) Math.min(2L * count + 4, Tensor.MAX_ARRAY_LENGTH));
    }
    pages[count++] = page;
  }

  int removeLast() {
    edits++;
    return pages[--count];
  }

  int clear(int entry) {
    edits++;
    int page = pages[entry];
    pages[entry] = GONE;
    return page;
  }
}
