package org.flashattn.jlama;

import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.KvBufferCache.KvBuffer;
import org.flashattn.Tensor;

/**
 * A conversation's keys or values in one layer, up to token {@code end}. Each of Jlama's pages is
 * an allocation of its own, so no page table can describe them.
 */
final class Pages {
  private final AbstractTensor<?, ?>[] pages;
  private final int end;
  private final int headSize;
  private final int pageTokens;

  Pages(AbstractTensor<?, ?>[] pages, int end, int headSize) {
    this.pages = pages;
    this.end = end;
    this.headSize = headSize;
    pageTokens = pages[0].shape().first();
  }

  /**
   * Opens a layer's pages one by one. If Jlama is asked for several that are not open yet, it maps
   * the same file for all of them.
   */
  static void open(KvBuffer memory, int layer, int end) {
    int pageTokens = memory.getKeyTensorsUptoPosition(layer, 0)[0].shape().first();
    for (int token = pageTokens; token < end; token += pageTokens) {
      memory.getKeyTensorForPosition(layer, token);
    }
  }

  int count() {
    return pages.length;
  }

  /** The tokens of a page that are in use. */
  Tensor page(Scope scope, int index) {
    int tokens = Math.min(pageTokens, end - index * pageTokens);
    return scope.heads(pages[index], headSize).slice(1, 0, tokens);
  }

  /** Stores the last tokens. */
  void store(Scope scope, Tensor rows) {
    int start = end - (int) rows.size(1);
    for (int index = start / pageTokens; index < pages.length; index++) {
      Tensor page = page(scope, index);
      long first = (long) index * pageTokens;
      long from = Math.max(start, first);
      page.slice(1, from - first, page.size(1))
          .copyFrom(rows.slice(1, from - start, first + page.size(1) - start));
    }
  }

  /** All tokens in one tensor, which is a copy if there are several pages. */
  Tensor joined(Scope scope) {
    Tensor head = page(scope, 0);
    if (pages.length == 1) {
      return head;
    }
    Tensor all = scope.tensor(head.type(), 1, end, head.size(2), headSize);
    for (int index = 0; index < pages.length; index++) {
      Tensor page = page(scope, index);
      long first = (long) index * pageTokens;
      all.slice(1, first, first + page.size(1)).copyFrom(page);
    }
    return all;
  }
}
