package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.IntUnaryOperator;

/**
 * Which pages hold which sequence's tokens, for the layers that have one window. It touches no
 * device memory, and has no lock.
 *
 * <p>A page may belong to several chains, and may have a {@link Claim}. Only a page of one chain
 * and no claim is written, so a chain that grows into another first takes a copy. A page of no
 * chain is free, or idle if it has a claim. Idle pages are taken when no free one is left.
 */
final class PagePool {
  static final int NO_WINDOW = Integer.MAX_VALUE;

  /** A wish to keep a page's contents for as long as there is room. */
  interface Claim {
    void evicted(PagePool pool);
  }

  /** A shared page whose contents a chain needs in a page of its own. */
  record Copy(int from, int to) {}

  private final int pageSize;
  private final int windowLeft;
  private final int rollback;
  private final int[] holders;
  private final Claim[] claims;
  private final int[] free;
  private int freeCount;
  // The least recently used comes first.
  private final Set<Integer> idle = new LinkedHashSet<>();

  PagePool(int pages, int pageSize, int windowLeft, int rollback) {
    this.rollback = rollback;
    this.pageSize = pageSize;
    this.windowLeft = windowLeft;
    holders = new int[pages];
    claims = new Claim[pages];
    free = new int[pages];
    Arrays.setAll(free, i -> pages - 1 - i);
    freeCount = pages;
  }

  int availablePages() {
    return freeCount + idle.size();
  }

  int pagesFor(int tokens) {
    return (int) (((long) tokens + pageSize - 1) / pageSize);
  }

  /** The first token that a chain of some length needs, to go on. */
  int firstNeeded(int length) {
    return Math.max(length - windowLeft, 0);
  }

  /** The least length, but for 0, from which a chain could go on. */
  int leastLength(Chain chain) {
    return chain.start() == 0 ? 0 : chain.start() + windowLeft;
  }

  /** Whether the chain's next step gives back pages. */
  boolean hasPagesBehind(Chain chain) {
    return chain.firstEntry() < firstKeptEntry(chain);
  }

  /** The most tokens by which the chain can grow, if no other does. */
  long room(Chain chain) {
    long pages = (long) chain.count() + availablePages() - pagesNeeded(List.of(chain), new int[1]);
    pages -= endsWithinPage(chain) && holders[lastPage(chain)] > 1 ? 1 : 0;
    return Math.max(pages * pageSize - chain.length(), 0);
  }

  /** As {@link Chain#slot}, with -1 for a negative token. */
  int[] slots(Chain chain, int[] tokens) {
    if ((long) free.length * pageSize > Integer.MAX_VALUE) {
      throw new IllegalStateException(
          "the cache has %s pages of %s tokens; expected at most %s tokens in all, for slots"
              .formatted(free.length, pageSize, Integer.MAX_VALUE));
    }
    int[] slots = new int[tokens.length];
    for (int i = 0; i < tokens.length; i++) {
      int token = tokens[i];
      if (token >= chain.length()) {
        throw new IllegalArgumentException(
            "tokens[%s] is %s; expected less than the sequence's length, %s"
                .formatted(i, token, chain.length()));
      }
      if (token >= 0 && token < chain.start()) {
        throw new IllegalArgumentException(
            "tokens[%s] is %s; expected at least %s, as the window has left the others behind"
                .formatted(i, token, chain.start()));
      }
      slots[i] = token < 0 ? -1 : (int) chain.slot(token);
    }
    return slots;
  }

  Chain fork(Chain parent) {
    return chain(parent.start(), parent.length(), entry -> parent.pages()[entry]);
  }

  /** A chain of some length on existing pages, which are given by entry. */
  Chain share(int length, IntUnaryOperator pages) {
    return chain(firstNeeded(length) / pageSize * pageSize, length, pages);
  }

  /** Throws unless there are pages for {@link #open}. */
  void requireRoomToOpen(int length) {
    requirePages(pagesFor(length) - firstNeeded(length) / pageSize);
  }

  /** A chain of some length, on new pages for the tokens that it needs to go on. */
  Chain open(int length) {
    return chain(firstNeeded(length), length, entry -> take());
  }

  /** The length is 0, or at least {@link #leastLength}. Last pages become idle first. */
  void truncate(Chain chain, int length) {
    for (int kept = pagesFor(length); chain.count() > kept; ) {
      release(chain.removeLast());
    }
    chain.setTokens(Math.min(chain.start(), length), length);
  }

  /** Throws unless all of these distinct chains can grow by their number of tokens. */
  void requireRoom(List<Chain> chains, int[] tokens) {
    requirePages(pagesNeeded(chains, tokens));
  }

  /**
   * Gives back the pages behind the window, and grows chains that {@link #requireRoom} has passed.
   * Returns the pages that have to be copied, in this order.
   */
  List<Copy> grow(List<Chain> chains, int[] tokens) {
    chains.forEach(this::releaseBehind);
    List<Copy> copies = new ArrayList<>();
    for (int i = 0; i < tokens.length; i++) {
      Chain chain = chains.get(i);
      if (tokens[i] > 0 && endsWithinPage(chain) && !isWritable(lastPage(chain))) {
        int shared = chain.removeLast();
        release(shared);
        chain.add(hold(take()));
        // With nothing else to evict, the chain has got its own page back, without the claim.
        if (lastPage(chain) != shared) {
          copies.add(new Copy(shared, lastPage(chain)));
        }
      }
      chain.setTokens(chain.start(), chain.length() + tokens[i]);
      for (int wanted = pagesFor(chain.length()); chain.count() < wanted; ) {
        chain.add(hold(take()));
      }
    }
    return copies;
  }

  /** Null if the page has none. */
  Claim claimOn(int page) {
    return claims[page];
  }

  boolean isIdle(int page) {
    return idle.contains(page);
  }

  /** The page belongs to a chain. */
  void claim(int page, Claim claim) {
    claims[page] = claim;
  }

  void unclaim(int page) {
    claims[page] = null;
    if (idle.remove(page)) {
      free[freeCount++] = page;
    }
  }

  /** The pages that a step takes, less those that it gives back. */
  private long pagesNeeded(List<Chain> chains, int[] tokens) {
    long needed = 0;
    Map<Integer, Integer> leavers = new HashMap<>();
    for (Chain chain : chains) {
      for (int entry = chain.firstEntry(); entry < firstKeptEntry(chain); entry++) {
        int page = chain.pages()[entry];
        needed -= leavers.merge(page, 1, Integer::sum) == holders[page] ? 1 : 0;
      }
    }
    for (int i = 0; i < tokens.length; i++) {
      Chain chain = chains.get(i);
      needed += pagesFor(chain.length() + tokens[i]) - chain.count();
      if (tokens[i] > 0 && endsWithinPage(chain) && holders[lastPage(chain)] > 1) {
        // The last of a page's holders keeps it.
        int page = lastPage(chain);
        needed += leavers.merge(page, 1, Integer::sum) < holders[page] ? 1 : 0;
      }
    }
    return needed;
  }

  private void requirePages(long needed) {
    if (needed > availablePages()) {
      String layers = windowLeft == NO_WINDOW ? "" : " in the layers with windowLeft " + windowLeft;
      throw new KvCacheFullException(
          "the new tokens need %s more pages%s; the cache has %s free, of %s"
              .formatted(needed, layers, availablePages(), free.length));
    }
  }

  private Chain chain(int start, int length, IntUnaryOperator pages) {
    Chain chain = new Chain(pageSize);
    chain.setTokens(start, length);
    for (int entry = 0, count = pagesFor(length); entry < count; entry++) {
      chain.add(entry < chain.firstEntry() ? Chain.GONE : hold(pages.applyAsInt(entry)));
    }
    return chain;
  }

  private void releaseBehind(Chain chain) {
    int first = firstKeptEntry(chain);
    for (int entry = chain.firstEntry(); entry < first; entry++) {
      release(chain.clear(entry));
    }
    chain.setTokens(Math.max(chain.start(), first * pageSize), chain.length());
  }

  private int firstKeptEntry(Chain chain) {
    return firstNeeded(Math.max(chain.length() - rollback, 0)) / pageSize;
  }

  private boolean endsWithinPage(Chain chain) {
    return chain.length() % pageSize != 0;
  }

  private static int lastPage(Chain chain) {
    return chain.pages()[chain.count() - 1];
  }

  private boolean isWritable(int page) {
    return holders[page] == 1 && claims[page] == null;
  }

  private int take() {
    if (freeCount == 0) {
      int oldest = idle.iterator().next();
      Claim claim = claims[oldest];
      unclaim(oldest);
      claim.evicted(this);
    }
    return free[--freeCount];
  }

  private int hold(int page) {
    if (holders[page]++ == 0 && claims[page] != null) {
      idle.remove(page);
    }
    return page;
  }

  private void release(int page) {
    if (page == Chain.GONE || --holders[page] > 0) {
      return;
    }
    if (claims[page] == null) {
      free[freeCount++] = page;
    } else {
      idle.add(page);
    }
  }
}
