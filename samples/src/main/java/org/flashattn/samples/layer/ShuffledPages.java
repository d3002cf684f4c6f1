package org.flashattn.samples.layer;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** A page table that deals all of a cache's pages at random to sequences of one length. */
final class ShuffledPages {
  private final int pageSize;
  private final int pagesPerSequence;
  private final int[] pages;
  private final Tensor table;
  private final Tensor lengths;

  ShuffledPages(DeviceStream stream, LayerShape shape, int pageSize) {
    if (shape.isRagged()) {
      throw new IllegalArgumentException("shape is " + shape.sizes() + "; expected equal lengths");
    }
    this.pageSize = pageSize;
    int batch = shape.lengths().size();
    pagesPerSequence = (shape.lengths().get(0) + pageSize - 1) / pageSize;
    List<Integer> order =
        new ArrayList<>(IntStream.range(0, batch * pagesPerSequence).boxed().toList());
    Collections.shuffle(order, new Random(1));
    pages = ints(order);
    table = stream.tensor(DataType.INT32, batch, pagesPerSequence).copyFrom(pages);
    lengths = stream.tensor(DataType.INT32, batch).copyFrom(ints(shape.lengths()));
  }

  int slots() {
    return pages.length * pageSize;
  }

  /** Allocates and fills a cache, and returns the inputs that attend to it. */
  AttentionInputs newCache(Tensor q, TokenPool tokens) {
    return tokens.newCache(q, pages.length, pageSize).pageTable(table).keyLengths(lengths);
  }

  int pageOf(int sequence, int key) {
    return pages[sequence * pagesPerSequence + key / pageSize];
  }

  int slotOf(int sequence, int key) {
    return pageOf(sequence, key) * pageSize + key % pageSize;
  }

  private static int[] ints(List<Integer> values) {
    return values.stream().mapToInt(Integer::intValue).toArray();
  }
}
