package org.flashattn.testkit;

import java.util.BitSet;

/**
 * A sequence whose last keys are its queries' own tokens, and form a tree of drafts. Keys and
 * queries are counted as they are stored.
 */
public final class DraftTree {
  private final int keys;
  private final int firstDraft;

  /** For each draft, its ancestors and itself. */
  private final BitSet[] lineages;

  /** Takes, for each query, an earlier one or -1; and the number of all keys. */
  public DraftTree(int[] parents, int keys) {
    this.keys = keys;
    firstDraft = keys - parents.length;
    lineages = new BitSet[parents.length];
    for (int draft = 0; draft < parents.length; draft++) {
      lineages[draft] = new BitSet();
      lineages[draft].set(draft);
      if (parents[draft] >= 0) {
        lineages[draft].or(lineages[parents[draft]]);
      }
    }
  }

  /** Returns where a query stands: after the keys before the drafts, and after its ancestors. */
  public int queryPosition(int query) {
    return firstDraft + lineages[query].cardinality() - 1;
  }

  /** Returns where a key stands. */
  public int keyPosition(int key) {
    return key < firstDraft ? key : queryPosition(key - firstDraft);
  }

  /** Returns whether a query descends from a key, and has the key's position in its window. */
  public boolean sees(Window window, int query, int key) {
    return (key < firstDraft || lineages[query].get(key - firstDraft))
        && window.keysSeenFrom(queryPosition(query), keys).contains(keyPosition(key));
  }
}
