package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * Which pages hold which sequence's tokens. It touches no device memory, and has no lock.
 *
 * <p>A page may belong to several chains, and is free when it belongs to none. Only a page that
 * belongs to one chain is written, so a chain that grows into a shared page first takes a copy.
 */
final class PagePool {
  /** One sequence's pages in order, as many as its length needs. */
  static final class Chain {
    private int[] pages = new int[0];
    private int count;
    private int length;
    private long edits;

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
  }

  /** A shared page whose contents a chain needs in a page of its own. */
  record Copy(int from, int to) {}

  private final int pageSize;
  private final int[] holders;
  private final int[] free;
  private int freeCount;

  PagePool(int pages, int pageSize) {
    this.pageSize = pageSize;
    holders = new int[pages];
    free = new int[pages];
    Arrays.setAll(free, i -> pages - 1 - i);
    freeCount = pages;
  }

  int freePages() {
    return freeCount;
  }

  int pagesFor(int tokens) {
    return (int) (((long) tokens + pageSize - 1) / pageSize);
  }

  /** The most tokens by which the chain can grow, if no other does. */
  long room(Chain chain) {
    long pages = (long) chain.count + freeCount - (endsInSharedPage(chain) ? 1 : 0);
    return Math.max(pages * pageSize - chain.length, 0);
  }

  /** Where a chain's tokens lie, in tokens from the first page's first; -1 for a negative one. */
  int[] slots(Chain chain, int[] tokens) {
    if ((long) free.length * pageSize > Integer.MAX_VALUE) {
      throw new IllegalStateException(
          "the cache has %s pages of %s tokens; expected at most %s tokens in all, for slots"
              .formatted(free.length, pageSize, Integer.MAX_VALUE));
    }
    int[] slots = new int[tokens.length];
    for (int i = 0; i < tokens.length; i++) {
      int token = tokens[i];
      if (token >= chain.length) {
        throw new IllegalArgumentException(
            "tokens[%s] is %s; expected less than the sequence's length, %s"
                .formatted(i, token, chain.length));
      }
      slots[i] = token < 0 ? -1 : chain.pages[token / pageSize] * pageSize + token % pageSize;
    }
    return slots;
  }

  Chain fork(Chain parent) {
    Chain child = new Chain();
    child.pages = Arrays.copyOf(parent.pages, parent.count);
    child.count = parent.count;
    child.length = parent.length;
    for (int page : child.pages) {
      holders[page]++;
    }
    return child;
  }

  void truncate(Chain chain, int length) {
    for (int kept = pagesFor(length); chain.count > kept; ) {
      dropLast(chain);
    }
    chain.length = length;
  }

  /** Throws unless all of these distinct chains can grow by their number of tokens. */
  void requireRoom(List<Chain> chains, int[] tokens) {
    long needed = 0;
    Map<Integer, Integer> leavers = new HashMap<>();
    for (int i = 0; i < tokens.length; i++) {
      Chain chain = chains.get(i);
      needed += pagesFor(chain.length + tokens[i]) - chain.count;
      if (tokens[i] > 0 && endsInSharedPage(chain)) {
        // The last of a page's holders keeps it.
        int page = chain.pages[chain.count - 1];
        needed += leavers.merge(page, 1, Integer::sum) < holders[page] ? 1 : 0;
      }
    }
    if (needed > freeCount) {
      throw new KvCacheFullException(
          "the new tokens need %s more pages; the cache has %s free, of %s"
              .formatted(needed, freeCount, free.length));
    }
  }

  /** Grows chains that {@link #requireRoom} has passed, and says which pages have to be copied. */
  List<Copy> grow(List<Chain> chains, int[] tokens) {
    List<Copy> copies = new ArrayList<>();
    for (int i = 0; i < tokens.length; i++) {
      Chain chain = chains.get(i);
      if (tokens[i] > 0 && endsInSharedPage(chain)) {
        int shared = dropLast(chain);
        copies.add(new Copy(shared, addPage(chain)));
      }
      chain.length += tokens[i];
      for (int wanted = pagesFor(chain.length); chain.count < wanted; ) {
        addPage(chain);
      }
    }
    return copies;
  }

  /** Whether the chain's next token would fall in a page that another chain holds too. */
  private boolean endsInSharedPage(Chain chain) {
    return chain.length % pageSize != 0 && holders[chain.pages[chain.count - 1]] > 1;
  }

  private int addPage(Chain chain) {
    if (chain.count == chain.pages.length) {
      chain.pages = Arrays.copyOf(chain.pages, (int) Math.min(2L * chain.count + 4, free.length));
    }
    int page = free[--freeCount];
    holders[page] = 1;
    chain.pages[chain.count++] = page;
    return page;
  }

  private int dropLast(Chain chain) {
    int page = chain.pages[--chain.count];
    chain.edits++;
    if (--holders[page] == 0) {
      free[freeCount++] = page;
    }
    return page;
  }
}
