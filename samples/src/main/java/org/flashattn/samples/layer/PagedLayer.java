package org.flashattn.samples.layer;

import java.util.Optional;
import java.util.function.IntFunction;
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
  private final ShuffledPages pages;
  private final TokenPool tokens;
  private final Tensor q;
  private final Tensor out;

  /**
   * Makes the queries and the page table.
   *
   * @param shape the sizes, with sequences of one length
   * @param queries how many of each sequence's last tokens are queries
   * @param cacheType the type of the keys and values; the queries are bf16 if it is quantised
   */
  public PagedLayer(
      DeviceStream stream, LayerShape shape, int queries, DataType cacheType, RandomPool numbers) {
    this.stream = stream;
    this.shape = shape;
    int batch = shape.lengths().size();
    pages = new ShuffledPages(stream, shape, PAGE_SIZE);
    tokens = TokenPool.withValues(stream, shape, cacheType, pages.slots(), numbers);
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
        pages::pageOf,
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
    return pages.newCache(q, tokens);
  }

  private int tokenOf(int sequence, int key) {
    return tokens.tokenAt(pages.slotOf(sequence, key));
  }
}
