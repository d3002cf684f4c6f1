package org.flashattn.samples.layer;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import java.util.Random;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/** A layer whose random normal keys and values lie in shuffled pages. */
public final class PagedLayer {
  /** The tokens in a page. */
  public static final int PAGE_SIZE = 16;

  private final DeviceStream stream;
  private final LayerShape shape;
  private final int pagesPerSequence;
  private final int[] pages;
  private final TokenPool tokens;
  private final Tensor q;
  private final Tensor out;
  private final Tensor table;
  private final Tensor lengths;

  /**
   * Makes the queries and the page table.
   *
   * @param shape the sizes, with sequences of one length
   * @param queries how many of each sequence's last tokens are queries
   * @param cacheType the type of the keys and values; the queries are bf16 if it is quantised
   */
  public PagedLayer(
      DeviceStream stream, LayerShape shape, int queries, DataType cacheType, RandomPool numbers) {
    if (shape.isRagged()) {
      throw new IllegalArgumentException("shape is " + shape.sizes() + "; expected equal lengths");
    }
    this.stream = stream;
    this.shape = shape;
    int batch = shape.lengths().size();
    pagesPerSequence = (shape.lengths().get(0) + PAGE_SIZE - 1) / PAGE_SIZE;
    List<Integer> order =
        new ArrayList<>(IntStream.range(0, batch * pagesPerSequence).boxed().toList());
    Collections.shuffle(order, new Random(1));
    pages = ints(order);
    table = stream.tensor(DataType.INT32, batch, pagesPerSequence).copyFrom(pages);
    lengths = stream.tensor(DataType.INT32, batch).copyFrom(ints(shape.lengths()));
    tokens = new TokenPool(stream, shape, cacheType, pages.length * PAGE_SIZE, numbers);
    DataType type = cacheType.bits() < 16 ? DataType.BF16 : cacheType;
    q = stream.tensor(type, batch, queries, shape.queryHeads(), shape.headSize());
    out = stream.tensor(type, q.shape());
    numbers.fill(q);
  }

  /** Prepares the forward call on a cache of its own. All such caches hold the same tokens. */
  public PreparedCall prepare() {
    return shape.mask().attention().prepare(stream, newCache(), AttentionResult.of(out));
  }

  /** As {@link Layer#check}. */
  public double check() {
    stream.synchronize();
    return new SampledCheck(shape, Scoring.PLAIN, Optional.empty(), q, out, this::head)
        .largestError(Precision.EXACT);
  }

  private SampledCheck.Head head(int sequence, int keyHead) {
    return new SampledCheck.Head(
        tokens.keys(keyHead), tokens.values(keyHead), key -> tokenOf(sequence, key));
  }

  /** With a cache of its own. */
  BlockSource blocks() {
    return new BlockSource(
        stream,
        shape,
        newCache(),
        q,
        out,
        reader(tokens::keys),
        reader(tokens::values),
        this::pageOf,
        PAGE_SIZE);
  }

  private BlockSource.Reader reader(IntFunction<float[]> pool) {
    int size = shape.headSize();
    return (sequence, head, which) -> {
      float[] all = pool.apply(head);
      int[] keys = which.stream().toArray();
      float[] rows = new float[keys.length * size];
      for (int i = 0; i < keys.length; i++) {
        System.arraycopy(all, tokenOf(sequence, keys[i]) * size, rows, i * size, size);
      }
      return rows;
    };
  }

  private AttentionInputs newCache() {
    return tokens.newCache(q, pages.length, PAGE_SIZE).pageTable(table).keyLengths(lengths);
  }

  private int pageOf(int sequence, int key) {
    return pages[sequence * pagesPerSequence + key / PAGE_SIZE];
  }

  private int tokenOf(int sequence, int key) {
    return tokens.tokenAt(pageOf(sequence, key) * PAGE_SIZE + key % PAGE_SIZE);
  }

  private static int[] ints(List<Integer> values) {
    return values.stream().mapToInt(Integer::intValue).toArray();
  }
}
