package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_BEST_BLOCKS;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;

/**
 * Chooses the blocks of keys that causal attention reads, by the product of each query with a
 * summary of each block.
 *
 * <p>An object holds the options, and is immutable: each option's method returns a new one.
 *
 * <pre>{@code
 * BlockSelection moba = BlockSelection.moba(128, 8);
 * Attention attention = Attention.causal().blocks(moba);
 * try (Tensor lists = moba.select(stream, attention, inputs);
 *     AttentionResult result = attention.forward(stream, inputs.blockLists(lists))) {
 *   // Backward takes the same lists.
 * }
 * }</pre>
 *
 * <p>A query's own block is the one that holds its position, and it takes none after that. Among
 * blocks that score the same, the one with the lower number wins. No matrix of scores is stored.
 */
public final class BlockSelection {
  private static final int TILE_QUERIES = 128;

  private final SelectionRule rule;
  private final boolean shared;
  private final boolean decoding;
  // 0 and null until they are set.
  private final int maxQueries;
  private final Tensor weights;

  private BlockSelection(
      SelectionRule rule, boolean shared, boolean decoding, int maxQueries, Tensor weights) {
    this.rule = rule;
    this.shared = shared;
    this.decoding = decoding;
    this.maxQueries = maxQueries;
    this.weights = weights;
  }

  private BlockSelection(SelectionRule rule, boolean shared) {
    this(rule, shared, /* decoding= */ false, /* maxQueries= */ 0, /* weights= */ null);
  }

  /**
   * {@return exact MoBA: in each head, a query takes its own block and the best earlier ones}
   *
   * @param blockSize the keys in a block, a positive multiple of 64
   * @param topK how many blocks a query takes, its own included; 1 to 65
   */
  public static BlockSelection moba(int blockSize, int topK) {
    int best = requireWithin("topK", topK, 1, FLASHATTN_MAX_BEST_BLOCKS + 1) - 1;
    return new BlockSelection(
        new SelectionRule(Summaries.requireBlockSize(blockSize), best, 0, 1, 0),
        /* shared= */ false);
  }

  /**
   * {@return a selection whose picks are united over each tile of 128 queries in a head, or
   * {@linkplain #forDecoding over heads}} Each query also takes the {@linkplain #firstBlocks first
   * block} and the {@linkplain #newestBlocks newest two}.
   *
   * <p>A query's result depends on the later queries of its tile, through their picks.
   *
   * @param blockSize the keys in a block, a positive multiple of 64
   * @param topK how many blocks before its own each query picks in each head; 0 to 64
   */
  public static BlockSelection shared(int blockSize, int topK) {
    int best = requireWithin("topK", topK, 0, FLASHATTN_MAX_BEST_BLOCKS);
    return new BlockSelection(
        new SelectionRule(Summaries.requireBlockSize(blockSize), best, 1, 2, 0),
        /* shared= */ true);
  }

  /**
   * {@return this selection with the blocks that begin a sequence always taken}
   *
   * @param blocks 0 or more; by default 0 for MoBA and 1 for shared selection
   */
  public BlockSelection firstBlocks(int blocks) {
    return with(rule.withFirst(requireWithin("firstBlocks", blocks, 0, FLASHATTN_MAX_COUNT)));
  }

  /**
   * {@return this selection with the blocks that end with a query's own always taken}
   *
   * @param blocks 1 or more; by default 1 for MoBA and 2 for shared selection
   */
  public BlockSelection newestBlocks(int blocks) {
    return with(rule.withNewest(requireWithin("newestBlocks", blocks, 1, FLASHATTN_MAX_COUNT)));
  }

  /**
   * {@return this selection with every block taken in short sequences} The device decides for each
   * sequence, so one graph serves both sides of the switch.
   *
   * @param keys attention is dense in a sequence with fewer than these; by default 0
   */
  public BlockSelection denseBelow(int keys) {
    return with(rule.withDenseBelow(requireWithin("denseBelow", keys, 0, FLASHATTN_MAX_COUNT)));
  }

  /**
   * {@return this selection for steps of one query a sequence, or a {@linkplain #maxQueries few}}
   * Shared selection then unites each query's picks over the query heads of a key head, and not
   * over a tile. MoBA's choice stays the same.
   */
  public BlockSelection forDecoding() {
    return new BlockSelection(rule, shared, /* decoding= */ true, maxQueries, weights);
  }

  /**
   * {@return this selection with {@link #newLists} padded to some length for each ragged sequence}
   * A longer one is reported as bad data.
   *
   * @param queries 1 or more; by default 1 {@linkplain #forDecoding for decoding}, and otherwise
   *     the lists are packed and suit any length
   */
  public BlockSelection maxQueries(int queries) {
    requireWithin("maxQueries", queries, 1, FLASHATTN_MAX_COUNT);
    return new BlockSelection(rule, shared, decoding, queries, weights);
  }

  /**
   * {@return this selection with learned summaries in place of means} They count only where it
   * makes the summaries: a cache has {@linkplain KvCacheBuilder#summaryWeights its own}.
   *
   * @param weights {@link DataType#FP32} [Hk, block size, D]: a summary is the sum of weights[h, t,
   *     d] * k[t, h, d] over its block's tokens t
   */
  public BlockSelection weights(Tensor weights) {
    return new BlockSelection(
        rule, shared, decoding, maxQueries, requireNonNull(weights, "weights is null"));
  }

  /**
   * Allocates room for summaries. One lies where its block's last key does, with that key's index
   * on the token axis divided by the block size. Blocks that are not whole have none.
   *
   * @param stream a stream on the tensors' device
   * @param inputs whose keys to summarise
   * @return {@link DataType#FP32} of k's shape, counted in channels, with the token axis divided by
   *     the block size and rounded up; it holds anything
   */
  public Tensor newSummaries(DeviceStream stream, AttentionInputs inputs) {
    long[] shape = Summaries.shape(new Extents(inputs).keyShape(), blockSize());
    return requireNonNull(stream, "stream is null").tensor(DataType.FP32, shape);
  }

  /**
   * Allocates summaries, and queues their computation from the keys as they are stored.
   *
   * @param stream a stream on the tensors' device
   * @param inputs whose keys to summarise
   * @return a tensor for {@link AttentionInputs#summaries}, freed when it or the stream is closed.
   *     It is 0 where there is no summary
   */
  public Tensor summarize(DeviceStream stream, AttentionInputs inputs) {
    return Allocations.allOrNone(
        stream,
        allocations -> {
          Tensor summaries = allocations.cleared(allocations.adopt(newSummaries(stream, inputs)));
          summarize(stream, inputs, summaries);
          return summaries;
        });
  }

  /**
   * Queues the computation of summaries into the caller's tensor.
   *
   * @param stream a stream on the tensors' device
   * @param inputs whose keys to summarise
   * @param into as {@link #newSummaries} gives it
   */
  public void summarize(DeviceStream stream, AttentionInputs inputs, Tensor into) {
    summarizeCall(stream, inputs, into).run();
  }

  /**
   * Validates the computation of summaries, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs whose keys to summarise
   * @param into as {@link #newSummaries} gives it
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepareSummarize(DeviceStream stream, AttentionInputs inputs, Tensor into) {
    return summarizeCall(stream, inputs, into).prepare();
  }

  /**
   * Allocates lists that are long enough for any choice.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what attention will read
   * @return {@link DataType#INT32} [B, H, blocks of queries, n], which holds anything. H is Hk for
   *     shared selection in decoding, and otherwise Hq. For a ragged q without {@link #maxQueries}
   *     or {@link #forDecoding} they are packed as [rows, H, n]: a row for each token of q, or with
   *     tiles of 128 queries tokens / 128 + B rows, of which sequence b's start at offsets[b] / 128
   *     + b
   */
  public Tensor newLists(DeviceStream stream, AttentionInputs inputs) {
    Extents extents = new Extents(inputs);
    long heads = shared && decoding ? extents.keyHeads() : extents.queryHeads();
    long entries =
        rule.longestList(
            Math.min(blockQueries(), extents.queries()),
            extents.queryHeads() / Math.max(heads, 1),
            extents.keys());
    requireNonNull(stream, "stream is null");
    if (extents.hasRaggedQueries() && maxQueries == 0 && !decoding) {
      long spare = blockQueries() > 1 ? extents.sequences() : 0;
      return stream.tensor(
          DataType.INT32, extents.queries() / blockQueries() + spare, heads, entries);
    }
    long rows = Summaries.blocksFor(longestSequence(extents), blockQueries());
    return stream.tensor(DataType.INT32, extents.sequences(), heads, rows, entries);
  }

  /**
   * Allocates lists and queues the choice. If the inputs have no {@linkplain
   * AttentionInputs#summaries summaries}, this makes them. In a hot loop, and under graph capture,
   * use {@link #prepareSelect} instead.
   *
   * @param stream a stream on the tensors' device
   * @param attention a causal one; of its options only the diagonal affects the choice
   * @param inputs what attention will read; q is FP16, BF16 or FP32
   * @return a tensor for {@link AttentionInputs#blockLists}, freed when it or the stream is closed
   */
  public Tensor select(DeviceStream stream, Attention attention, AttentionInputs inputs) {
    return Allocations.allOrNone(
        stream,
        allocations -> {
          Tensor lists = allocations.adopt(newLists(stream, inputs));
          if (inputs.summaries() != null) {
            select(stream, attention, inputs, lists);
            return lists;
          }
          try (Tensor summaries = summarize(stream, inputs)) {
            select(stream, attention, inputs.summaries(summaries), lists);
            return lists;
          }
        });
  }

  /**
   * Queues the choice into the caller's tensor.
   *
   * @param stream a stream on the tensors' device
   * @param attention a causal one; of its options only the diagonal affects the choice
   * @param inputs what attention will read, with {@linkplain AttentionInputs#summaries summaries}
   * @param into as {@link #newLists} gives it
   */
  public void select(
      DeviceStream stream, Attention attention, AttentionInputs inputs, Tensor into) {
    selectCall(stream, attention, inputs, into).run();
  }

  /**
   * Validates the choice and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param attention a causal one; of its options only the diagonal affects the choice
   * @param inputs what attention will read, with {@linkplain AttentionInputs#summaries summaries}
   * @param into as {@link #newLists} gives it
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepareSelect(
      DeviceStream stream, Attention attention, AttentionInputs inputs, Tensor into) {
    return selectCall(stream, attention, inputs, into).prepare();
  }

  /** {@return the options, such as "moba, block_k=128, best_blocks=7, first_blocks=0, ..."} */
  @Override
  public String toString() {
    return "%s%s, block_k=%s, best_blocks=%s, first_blocks=%s, newest_blocks=%s, dense_below=%s"
        .formatted(
            shared ? "shared" : "moba",
            decoding ? " for decoding" : "",
            rule.blockSize(),
            rule.best(),
            rule.first(),
            rule.newest(),
            rule.denseBelow());
  }

  int blockSize() {
    return rule.blockSize();
  }

  /** How many queries share a list. */
  int blockQueries() {
    return shared && !decoding ? TILE_QUERIES : 1;
  }

  Summaries summariesIn(Tensor tensor) {
    return new Summaries(tensor, blockSize(), weights);
  }

  private long longestSequence(Extents extents) {
    int bound = Math.max(maxQueries, 1);
    return extents.hasRaggedQueries() ? Math.min(extents.queries(), bound) : extents.queries();
  }

  private Call<?> summarizeCall(DeviceStream stream, AttentionInputs inputs, Tensor into) {
    Slots keys = requireNonNull(inputs, "inputs is null").slots();
    return summariesIn(requireNonNull(into, "into is null"))
        .update(stream, new Operands(), keys, /* oldLengths= */ null);
  }

  private Call<?> selectCall(
      DeviceStream stream, Attention attention, AttentionInputs inputs, Tensor into) {
    Attention sparse = requireNonNull(attention, "attention is null").blocks(this);
    return rule.select(stream, sparse, inputs, requireNonNull(into, "into is null"));
  }

  private BlockSelection with(SelectionRule other) {
    return new BlockSelection(other, shared, decoding, maxQueries, weights);
  }
}
