package org.flashattn.jlama;

import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.KvBufferCache.KvBuffer;
import java.nio.FloatBuffer;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * A conversation's keys or values in one layer, up to token {@code end}. Each of Jlama's pages is
 * an allocation of its own, so no page table can describe them.
 */
final class Pages {
  /** So many keys, and as many values, stay in a core's cache between their copy and their use. */
  private static final int GROUP_BYTES = 256 << 10;

  private final AbstractTensor<?, ?>[] pages;
  private final int end;
  private final int headSize;
  private final int pageTokens;
  private final int width;
  private final int groupPages;

  Pages(AbstractTensor<?, ?>[] pages, int end, int headSize) {
    this.pages = pages;
    this.end = end;
    this.headSize = headSize;
    pageTokens = pages[0].shape().first();
    width = pages[0].shape().last();
    groupPages = Math.max(1, GROUP_BYTES / Float.BYTES / width / pageTokens);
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

  /** A page may hold a few dozen tokens, too few to be worth a call, so pages go in groups. */
  int groups() {
    return Math.ceilDiv(pages.length, groupPages);
  }

  Tensor group(Scope scope, int index) {
    return join(scope, index * groupPages, Math.min(pages.length, (index + 1) * groupPages));
  }

  Tensor all(Scope scope) {
    return join(scope, 0, pages.length);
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

  /** The tokens of a page that are in use. */
  private Tensor page(Scope scope, int index) {
    return scope.heads(pages[index], headSize).slice(1, 0, tokens(index, index + 1));
  }

  /** Some pages in one tensor, which is a copy if there are several. */
  private Tensor join(Scope scope, int from, int to) {
    if (to - from == 1) {
      return page(scope, from);
    }
    Tensor joined = scope.tensor(DataType.FP32, 1, tokens(from, to), width / headSize, headSize);
    // To wrap a page as a tensor would take longer than to copy it.
    FloatBuffer target = Scope.memoryOf(joined);
    for (int index = from; index < to; index++) {
      int offset = (index - from) * pageTokens * width;
      target.put(offset, Internals.buffer(pages[index]), 0, tokens(index, index + 1) * width);
    }
    return joined;
  }

  private int tokens(int fromPage, int toPage) {
    return Math.min(end, toPage * pageTokens) - fromPage * pageTokens;
  }
}
