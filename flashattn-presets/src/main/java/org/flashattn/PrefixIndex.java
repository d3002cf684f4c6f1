package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * Finds the pages of a prefix by its token ids. A scope is a tree with a node for each whole page
 * of tokens. Ids and scopes are compared in full, so a hash only speeds up the search.
 */
final class PrefixIndex {
  /** Comparable, so that ids which are chosen to collide cost the map only a logarithm. */
  private static final class Key implements Comparable<Key> {
    private final long parent;
    private final int[] ids;

    Key(Node parent, int[] ids) {
      this.parent = parent == null ? 0 : parent.number;
      this.ids = ids;
    }

    @Override
    public int compareTo(Key other) {
      int order = Long.compare(parent, other.parent);
      return order != 0 ? order : Arrays.compare(ids, other.ids);
    }

    @Override
    public boolean equals(Object other) {
      return other instanceof Key key && compareTo(key) == 0;
    }

    @Override
    public int hashCode() {
      return 31 * Long.hashCode(parent) + Arrays.hashCode(ids);
    }
  }

  /** Lasts for as long as it has a page in some pool, or a child. */
  private final class Node implements PagePool.Claim {
    private final long number = ++nodesMade;
    private final String scope;
    private final Key key;
    private final Node parent;
    private final int[] pages = new int[pools.size()];
    private int children;

    Node(String scope, Key key, Node parent) {
      this.scope = scope;
      this.key = key;
      this.parent = parent;
      Arrays.fill(pages, Chain.GONE);
    }

    @Override
    public void evicted(PagePool pool) {
      pages[pools.all().indexOf(pool)] = Chain.GONE;
      prune(this);
    }
  }

  private final PagePools pools;
  private final int pageSize;
  // Only the scopes that have a node.
  private final Map<String, Map<Key, Node>> byScope = new HashMap<>();
  private long nodesMade;

  PrefixIndex(PagePools pools, int pageSize) {
    this.pools = pools;
    this.pageSize = pageSize;
  }

  /** A sequence on the longest prefix, short of the last id, from which every layer can go on. */
  SequenceState start(String scope, int[] ids) {
    List<Node> path = find(scope, ids, Math.max(ids.length - 1, 0) / pageSize);
    // By pool, the entry after the last page that is gone.
    int[] wholeFrom = new int[pools.size()];
    int longest = 0;
    for (int count = 1; count <= path.size(); count++) {
      boolean usable = true;
      for (int pool = 0; pool < pools.size(); pool++) {
        if (path.get(count - 1).pages[pool] == Chain.GONE) {
          wholeFrom[pool] = count;
        }
        usable &= wholeFrom[pool] * pageSize <= pools.get(pool).firstNeeded(count * pageSize);
      }
      longest = usable ? count : longest;
    }
    int length = longest * pageSize;
    List<Chain> chains =
        pools
            .indices()
            .mapToObj(pool -> pools.get(pool).share(length, entry -> path.get(entry).pages[pool]))
            .toList();
    return new SequenceState(chains, scope, length);
  }

  /** Throws unless {@link #add} can take the sequence under these ids. */
  void requireAddable(SequenceState sequence, int[] ids) {
    if (sequence.scope == null) {
      throw new IllegalArgumentException(
          "sequence has no scope; expected one from addPrompt(scope, tokenIds)");
    }
    int count = wholePages(sequence, ids);
    if (count * pageSize > sequence.appended) {
      throw new IllegalStateException(
          "the tokens from %s on were not appended in every layer; expected all appends first, or Batch.markAppended after a graph of them"
              .formatted(sequence.appended));
    }
    List<Node> path = find(sequence.scope, ids, count);
    for (int pool = 0; pool < pools.size(); pool++) {
      Chain chain = sequence.chains.get(pool);
      for (int entry = chain.firstEntry(); entry < count; entry++) {
        PagePool.Claim claim = pools.get(pool).claimOn(chain.pages()[entry]);
        if (claim != null && (entry >= path.size() || !claim.equals(path.get(entry)))) {
          throw new IllegalArgumentException(
              "tokenIds differs, before index %s, from the ids under which the sequence's pages are cached; expected the same"
                  .formatted((entry + 1) * pageSize));
        }
      }
    }
  }

  void add(SequenceState sequence, int[] ids) {
    Node node = null;
    for (int entry = 0, count = wholePages(sequence, ids); entry < count; entry++) {
      node = child(sequence.scope, node, key(node, ids, entry));
      for (int pool = 0; pool < pools.size(); pool++) {
        offer(node, pool, sequence.chains.get(pool), entry);
      }
    }
    prune(node);
  }

  void forget(String scope) {
    for (Node node : nodesOf(scope).values()) {
      for (int pool = 0; pool < pools.size(); pool++) {
        if (node.pages[pool] != Chain.GONE) {
          pools.get(pool).unclaim(node.pages[pool]);
        }
      }
    }
    byScope.remove(scope);
  }

  private Map<Key, Node> nodesOf(String scope) {
    return byScope.getOrDefault(scope, Map.of());
  }

  /** A page in use replaces an idle one with the same tokens, which could be evicted too early. */
  private void offer(Node node, int index, Chain chain, int entry) {
    PagePool pool = pools.get(index);
    int old = node.pages[index];
    // A restored chain may lack the first tokens of its first page.
    if (entry * pageSize < chain.start() || (old != Chain.GONE && !pool.isIdle(old))) {
      return;
    }
    if (old != Chain.GONE) {
      pool.unclaim(old);
    }
    node.pages[index] = chain.pages()[entry];
    pool.claim(node.pages[index], node);
  }

  private int wholePages(SequenceState sequence, int[] ids) {
    return Math.min(ids.length, sequence.length()) / pageSize;
  }

  /** The nodes of the first pages of some ids, as far as there are any. */
  private List<Node> find(String scope, int[] ids, int most) {
    Map<Key, Node> nodes = nodesOf(scope);
    List<Node> path = new ArrayList<>();
    for (Node node = null; path.size() < most; path.add(node)) {
      node = nodes.get(key(node, ids, path.size()));
      if (node == null) {
        break;
      }
    }
    return path;
  }

  private Key key(Node parent, int[] ids, int entry) {
    return new Key(parent, Arrays.copyOfRange(ids, entry * pageSize, (entry + 1) * pageSize));
  }

  private Node child(String scope, Node parent, Key key) {
    Map<Key, Node> nodes = byScope.computeIfAbsent(scope, none -> new HashMap<>());
    Node node = nodes.get(key);
    if (node == null) {
      node = new Node(scope, key, parent);
      nodes.put(key, node);
      if (parent != null) {
        parent.children++;
      }
    }
    return node;
  }

  private void prune(Node leaf) {
    for (Node node = leaf; node != null && isEmpty(node); node = node.parent) {
      Map<Key, Node> nodes = nodesOf(node.scope);
      nodes.remove(node.key);
      if (nodes.isEmpty()) {
        byScope.remove(node.scope);
      }
      if (node.parent != null) {
        node.parent.children--;
      }
    }
  }

  private static boolean isEmpty(Node node) {
    return node.children == 0 && Arrays.stream(node.pages).allMatch(page -> page == Chain.GONE);
  }
}
