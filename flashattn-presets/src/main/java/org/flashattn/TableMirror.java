package org.flashattn;

import java.util.Arrays;
import java.util.List;

/** The host's copy of a page table, which tells what the device's copy lacks. */
final class TableMirror {
  /** Sending this many unchanged entries costs about as much as starting another upload. */
  private static final int BRIDGED_ENTRIES = 4096;

  /** Takes the entries of the flattened table from {@code from} to before {@code to}. */
  interface Uploader {
    void upload(int[] entries, int from, int to);
  }

  /** A row starts with {@code count} pages of a chain, as they were after so many edits. */
  private record Row(Chain chain, long edits, int count) {}

  private final int width;
  private final int[] entries;
  private final Row[] rows;

  TableMirror(int height, int width) {
    this.width = width;
    entries = new int[height * width];
    rows = new Row[height];
  }

  /** Puts the chains in the first rows, and uploads what that changes, neighbours together. */
  void update(List<Chain> chains, Uploader uploader) {
    int from = 0;
    int to = 0;
    for (int row = 0; row < chains.size(); row++) {
      Chain chain = chains.get(row);
      int kept = entriesInPlace(row, chain);
      rows[row] = new Row(chain, chain.edits(), chain.count());
      if (kept == chain.count()) {
        continue;
      }
      int start = row * width + kept;
      System.arraycopy(chain.pages(), kept, entries, start, chain.count() - kept);
      if (from == to) {
        from = start;
      } else if (start - to > BRIDGED_ENTRIES) {
        uploader.upload(entries, from, to);
        from = start;
      }
      to = row * width + chain.count();
    }
    if (from < to) {
      uploader.upload(entries, from, to);
    }
  }

  /** Whether two neighbours among the first rows begin with the same page. */
  boolean sharesFirstPage(int height) {
    for (int row = 1; row < height; row++) {
      int page = firstPage(row);
      if (page != Chain.GONE && page == firstPage(row - 1)) {
        return true;
      }
    }
    return false;
  }

  private int firstPage(int row) {
    return rows[row].count() > 0 ? entries[row * width] : Chain.GONE;
  }

  /** How many of the chain's first pages the row has already. */
  private int entriesInPlace(int row, Chain chain) {
    Row was = rows[row];
    if (was == null) {
      return 0;
    }
    if (was.chain() == chain && was.edits() == chain.edits()) {
      return was.count();
    }
    int common = Math.min(was.count(), chain.count());
    int start = row * width;
    int mismatch = Arrays.mismatch(entries, start, start + common, chain.pages(), 0, common);
    return mismatch < 0 ? common : mismatch;
  }
}
