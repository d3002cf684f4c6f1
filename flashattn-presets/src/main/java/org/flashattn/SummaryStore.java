package org.flashattn;

import java.util.Map;

/**
 * The summaries of a cache's keys, for the layers of one shape.
 *
 * <p>A summary lies in the page of its block's last key. So a fork shares it, and one that a
 * truncation makes stale is not read until an append completes the block, and writes it, again.
 *
 * @param pages [layers, pages, summaries in a page, heads, head size]
 * @param weights by index on the first axis
 */
record SummaryStore(Tensor pages, int pageSize, int blockSize, Map<Integer, Tensor> weights) {
  static final SummaryStore NONE = new SummaryStore(null, 0, 0, Map.of());

  boolean isKept() {
    return pages != null;
  }

  /** Null if the cache keeps none. */
  Summaries of(int layer) {
    return pages == null
        ? null
        : new Summaries(pages.select(0, layer), blockSize, weights.get(layer));
  }

  /** Queues zeros, in every layer, for the blocks that a chain's last tokens complete. */
  void erase(Chain chain, int tokens, Tensor zero) {
    if (pages == null) {
      return;
    }
    int whole = chain.length() / blockSize;
    for (int block = (chain.length() - tokens) / blockSize; block < whole; block++) {
      int last = (block + 1) * blockSize - 1;
      Tensor summary =
          pages.select(1, chain.pages()[last / pageSize]).select(1, last % pageSize / blockSize);
      summary.copyFrom(zero.broadcast(summary.shape()));
    }
  }

  /** Queues a copy of one page's summaries in every layer. */
  void copy(PagePool.Copy copy) {
    if (pages != null) {
      PageStore.copy(pages, copy);
    }
  }
}
