package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.EnumMap;
import java.util.Locale;
import java.util.Map;
import java.util.StringJoiner;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_backward_args;

/**
 * Exact attention, softmax(scale * q * k^T) * v, computed without storing the scores.
 *
 * <p>An object holds the options, and is immutable: each option's method returns a new one.
 *
 * <pre>{@code
 * Attention attention = Attention.causal().windowLeft(1023);
 * try (AttentionResult result = attention.forward(stream, q, k, v)) {
 *   float[] output = result.output().toFloatArray();
 * }
 * }</pre>
 *
 * <p>Query i of a sequence stands at position p = i + {@linkplain #diagonal diagonal}. It sees key
 * j if every option that is set agrees: j &lt;= p ({@link #causal}), j &gt;= p - left ({@link
 * #windowLeft}), j &lt;= p + right ({@link #windowRight}), j and p lie in one {@link #chunk}, the
 * {@linkplain AttentionInputs#mask mask} is true, and its {@linkplain #blocks(int, int) block} is
 * kept. Sums are in fp32 unless {@link #precision} allows less, and forward gives the same bits
 * each time.
 *
 * <p>Options are checked with the tensors, before anything runs. Messages use the C names, such as
 * {@code window_left}.
 */
public final class Attention {
  /** Named as in the C ABI. */
  private enum Option {
    SCALE(FlashAttn.FLASHATTN_SCALE),
    DIAGONAL(FlashAttn.FLASHATTN_DIAGONAL),
    WINDOW_LEFT(FlashAttn.FLASHATTN_WINDOW_LEFT),
    WINDOW_RIGHT(FlashAttn.FLASHATTN_WINDOW_RIGHT),
    SOFTCAP(FlashAttn.FLASHATTN_SOFTCAP),
    CHUNK(FlashAttn.FLASHATTN_CHUNK),
    BLOCK_Q(FlashAttn.FLASHATTN_BLOCKS),
    BLOCK_K(FlashAttn.FLASHATTN_BLOCKS),
    DROPOUT(FlashAttn.FLASHATTN_DROPOUT),
    SEED(FlashAttn.FLASHATTN_DROPOUT),
    OFFSET(FlashAttn.FLASHATTN_DROPOUT),
    SCALE_BLOCK(FlashAttn.FLASHATTN_SCALE_BLOCK),
    PRECISION(FlashAttn.FLASHATTN_PRECISION),
    BATCH_INVARIANT(FlashAttn.FLASHATTN_BATCH_INVARIANT),
    ALL_ROWS(FlashAttn.FLASHATTN_ALL_ROWS),
    SHARED_PREFIX(FlashAttn.FLASHATTN_SHARED_PREFIX),
    DETERMINISTIC(FlashAttn.FLASHATTN_DETERMINISTIC),
    BIAS_GRADIENT(FlashAttn.FLASHATTN_BIAS_GRADIENT),
    MERGED_LSE(FlashAttn.FLASHATTN_MERGED_LSE);

    // These belong in backward's struct, and not in forward's.
    private static final long BACKWARD_BITS =
        DETERMINISTIC.bit | BIAS_GRADIENT.bit | MERGED_LSE.bit;

    private final long bit;

    Option(long bit) {
      this.bit = bit;
    }

    flashattn_attention_args set(flashattn_attention_args args, Object value) {
      return switch (this) {
        case SCALE -> args.scale((Double) value);
        case DIAGONAL -> args.diagonal((Long) value);
        case WINDOW_LEFT -> args.window_left((Long) value);
        case WINDOW_RIGHT -> args.window_right((Long) value);
        case SOFTCAP -> args.softcap((Double) value);
        case CHUNK -> args.chunk((Integer) value);
        case BLOCK_Q -> args.block_q((Integer) value);
        case BLOCK_K -> args.block_k((Integer) value);
        case DROPOUT -> args.dropout((Double) value);
        case SEED -> args.seed((Long) value);
        case OFFSET -> args.offset((Long) value);
        case SCALE_BLOCK -> args.scale_block((Integer) value);
        case PRECISION -> args.precision(((Precision) value).code());
        case BATCH_INVARIANT, ALL_ROWS, SHARED_PREFIX, DETERMINISTIC, BIAS_GRADIENT, MERGED_LSE ->
            args;
      };
    }
  }

  private final boolean causal;
  private final Map<Option, Object> options;

  private Attention(boolean causal, Map<Option, Object> options) {
    this.causal = causal;
    this.options = options;
  }

  /** {@return attention in which each query sees every key of its sequence} */
  public static Attention full() {
    return new Attention(/* causal= */ false, new EnumMap<>(Option.class));
  }

  /** {@return attention in which no query sees a key beyond its own position} */
  public static Attention causal() {
    return new Attention(/* causal= */ true, new EnumMap<>(Option.class));
  }

  /**
   * {@return this attention with another factor on the scores than 1 / sqrt(D)}
   *
   * @param scale any finite number up to 1.7e38 in size, 0 and negative ones included
   */
  public Attention scale(double scale) {
    return with(Option.SCALE, scale);
  }

  /**
   * {@return this attention with query i at position i + diagonal} The default, Sk - Sq for each
   * sequence, aligns its last query with its last key.
   *
   * <p>There is one exception. Dense q and k of one length, with {@link AttentionInputs#keyLengths}
   * but without query lengths or pages, are a right-padded batch, and the default there is 0.
   *
   * @param diagonal 0 aligns the first query with the first key; other values place a shard of the
   *     queries within a longer sequence. At most 2^40 in size
   */
  public Attention diagonal(long diagonal) {
    return with(Option.DIAGONAL, diagonal);
  }

  /**
   * {@return the same as {@link #diagonal(long)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param diagonal as there
   */
  public Attention diagonal(int diagonal) {
    return diagonal((long) diagonal);
  }

  /**
   * {@return this attention with earlier keys hidden}
   *
   * @param left how many keys before its own position a query sees; 0 or more
   */
  public Attention windowLeft(long left) {
    return with(Option.WINDOW_LEFT, left);
  }

  /**
   * {@return the same as {@link #windowLeft(long)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param left as there
   */
  public Attention windowLeft(int left) {
    return windowLeft((long) left);
  }

  /**
   * {@return this attention with later keys hidden}
   *
   * @param right how many keys after its own position a query sees; 0 or more
   */
  public Attention windowRight(long right) {
    return with(Option.WINDOW_RIGHT, right);
  }

  /**
   * {@return the same as {@link #windowRight(long)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param right as there
   */
  public Attention windowRight(int right) {
    return windowRight((long) right);
  }

  /**
   * {@return this attention with each scaled product x bounded to softcap * tanh(x / softcap)}
   *
   * @param softcap a positive, finite number
   */
  public Attention softcap(double softcap) {
    return with(Option.SOFTCAP, softcap);
  }

  /**
   * {@return this attention with each query seeing only the keys of its own chunk}
   *
   * @param size 1 or more: positions n * size to (n + 1) * size - 1 form a chunk
   */
  public Attention chunk(int size) {
    return with(Option.CHUNK, size);
  }

  /**
   * {@return this attention with each block of queries seeing only some blocks of keys} The inputs
   * say which, with a {@linkplain AttentionInputs#blockMask mask} or {@linkplain
   * AttentionInputs#blockLists lists}. Blocks count from each sequence's first query and key.
   *
   * @param queries how many form a block: 1, or a positive multiple of 16
   * @param keys how many form a block: a positive multiple of 64
   */
  public Attention blocks(int queries, int keys) {
    return with(Option.BLOCK_Q, queries).with(Option.BLOCK_K, keys);
  }

  /**
   * {@return this attention with the {@linkplain #blocks(int, int) blocks} of a selection's lists}
   *
   * @param selection the one that writes the inputs' {@link AttentionInputs#blockLists}
   */
  public Attention blocks(BlockSelection selection) {
    return blocks(
        requireNonNull(selection, "selection is null").blockQueries(), selection.blockSize());
  }

  /**
   * {@return this attention with some probabilities dropped, and the others divided by 1 - share}
   * The log-sum-exp stays the same.
   *
   * <p>Which are dropped depends only on the seed, the offset, and the sequence, head, query and
   * key, on every back end. So backward finds forward's mask again, and a prepared call drops the
   * same ones at each run. For a new mask, add {@link Plan#offsetAdvance} to the offset.
   *
   * @param share from 0 to under 1; it is honoured to 2^-16
   * @param seed any 64 bits
   * @param offset any 64 bits
   */
  public Attention dropout(double share, long seed, long offset) {
    return with(Option.DROPOUT, share).with(Option.SEED, seed).with(Option.OFFSET, offset);
  }

  /**
   * {@return this attention with leave to trade accuracy for speed} The inputs and the output keep
   * their types; any narrower copies are made in the stream's workspace.
   *
   * <p>Where the back end has no such kernel, or that kernel does not take the call or would be
   * slower, attention is exact. {@link #explain} names the kernel.
   *
   * @param precision any but {@link Precision#EXACT} needs an FP16 or BF16 q, or for {@link
   *     Precision#BF16} an FP32 one, and is refused by backward
   */
  public Attention precision(Precision precision) {
    boolean exact = requireNonNull(precision, "precision is null") == Precision.EXACT;
    return with(Option.PRECISION, exact ? null : precision);
  }

  /**
   * {@return this attention with a scale for each block of an 8-bit q's and k's tokens}
   *
   * @param tokens a positive multiple of 64. Blocks count from each sequence's first token, and
   *     must cover the longest
   * @see AttentionInputs#queryQuantization
   */
  public Attention scaleBlock(int tokens) {
    return with(Option.SCALE_BLOCK, tokens);
  }

  /** {@return this attention with backward giving the same bits each time} Forward always does. */
  public Attention deterministic() {
    return with(Option.DETERMINISTIC, true);
  }

  /**
   * {@return this attention with backward also giving the {@linkplain AttentionGradients#bias
   * gradient of the bias}} Gradients {@linkplain AttentionGradients#withBias with room for it}
   * imply this.
   */
  public Attention biasGradient() {
    return with(Option.BIAS_GRADIENT, true);
  }

  /**
   * {@return this attention for a backward over a shard of the keys, with the result of all shards}
   * The weights then always come from that result's log-sum-exp. Without this, a huge one is worked
   * out again wherever the shard seems to hold all of a row's weight.
   */
  public Attention mergedLse() {
    return with(Option.MERGED_LSE, true);
  }

  /**
   * {@return this attention with no bit of a sequence's result depending on what else is in the
   * batch} Otherwise a GPU cuts the keys among its cores to suit the whole batch, which is faster,
   * but changes the order of the sums.
   */
  public Attention batchInvariant() {
    return with(Option.BATCH_INVARIANT, true);
  }

  /**
   * {@return this attention with the hint that neighbouring sequences begin with the same pages}
   * Each run finds in the {@linkplain AttentionInputs#pageTable page table} how far they do, and
   * reads those pages once. Prefixes may nest. The hint changes only the order of the sums, so
   * {@link #batchInvariant} overrides it. The inputs of a {@link KvCache.Batch} whose step shares
   * pages imply it.
   */
  public Attention sharedPrefix() {
    return with(Option.SHARED_PREFIX, true);
  }

  /**
   * {@return this attention with results also for the rows of a ragged q outside its offsets} They
   * get those of {@linkplain AttentionInputs#queryLengths padding}. Otherwise a call leaves these
   * rows of the caller's tensors alone. A call that allocates its outputs always writes them.
   */
  public Attention allRows() {
    return with(Option.ALL_ROWS, true);
  }

  /**
   * Queues attention over a dense batch, as {@link #forward(DeviceStream, AttentionInputs)} does.
   *
   * @param stream a stream on the tensors' device
   * @param q [B, Sq, Hq, D]
   * @param k [B, Sk, Hk, D]
   * @param v [B, Sk, Hk, Dv]
   * @return the output, [B, Sq, Hq, Dv], and the log-sum-exp, [B, Sq, Hq]
   */
  public AttentionResult forward(DeviceStream stream, Tensor q, Tensor k, Tensor v) {
    return forward(stream, AttentionInputs.of(q, k, v));
  }

  /**
   * Allocates the outputs and queues attention, for {@linkplain #allRows all rows}. In a hot loop,
   * and under graph capture, use {@link #prepare} instead.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @return packed tensors, freed when the result or the stream is closed. An 8-bit q gives BF16
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public AttentionResult forward(DeviceStream stream, AttentionInputs inputs) {
    return new AttentionCall(stream, this, inputs).forward();
  }

  /**
   * Queues attention into the caller's tensors, with the statistics and the probabilities if there
   * is room for them.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @param into where to write; it must not overlap the inputs or itself
   */
  public void forward(DeviceStream stream, AttentionInputs inputs, AttentionResult into) {
    new AttentionCall(stream, this, inputs).into(into).run();
  }

  /**
   * Validates a call and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @param into where to write; it must not overlap the inputs or itself
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepare(DeviceStream stream, AttentionInputs inputs, AttentionResult into) {
    return new AttentionCall(stream, this, inputs).into(into).prepare();
  }

  /**
   * Validates a call and says how {@link #forward(DeviceStream, AttentionInputs)} would run it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what the call would read
   * @return the kernel and, if it is the general one, why
   */
  public Plan explain(DeviceStream stream, AttentionInputs inputs) {
    return new AttentionCall(stream, this, inputs).plan();
  }

  /**
   * Queues one pass over the inputs' mask, bias and ranges, for all the layers that share them. The
   * result serves calls with any options and head sizes, forward and backward.
   *
   * @param stream a stream on the tensors' device
   * @param inputs those of any such call, with the same numbers of heads
   * @return bytes for {@link AttentionInputs#preparedMask}, freed when they or the stream are
   *     closed
   * @throws DeviceOutOfMemoryException if there is no room for them
   */
  public Tensor prepareMask(DeviceStream stream, AttentionInputs inputs) {
    return new MaskCall(stream, this, inputs).prepareMask();
  }

  /**
   * Likewise into an earlier result, after the contents have changed but not the shapes. A graph
   * can capture this.
   *
   * @param stream a stream on the tensors' device
   * @param inputs those of any such call, with the same numbers of heads
   * @param into where to write
   */
  public void prepareMask(DeviceStream stream, AttentionInputs inputs, Tensor into) {
    new MaskCall(stream, this, inputs).run(into);
  }

  /**
   * Allocates the gradients and queues backward, which has to have the options that forward had.
   * Keys and values are dense or ragged, and of q's type. In a hot loop, and under graph capture,
   * use {@link #prepareBackward} instead.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what forward read
   * @param result what forward wrote, with the log-sum-exp
   * @param resultGradient the loss's gradient by the output and, optionally, by the log-sum-exp
   * @return packed gradients of q, k, v and any sinks, freed when they or the stream are closed
   * @throws DeviceOutOfMemoryException if there is no room for the gradients
   */
  public AttentionGradients backward(
      DeviceStream stream,
      AttentionInputs inputs,
      AttentionResult result,
      AttentionResult resultGradient) {
    return new BackwardCall(stream, this, inputs, result, resultGradient).backward();
  }

  /**
   * Queues backward into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what forward read
   * @param result what forward wrote, with the log-sum-exp
   * @param resultGradient the loss's gradient by the output and, optionally, by the log-sum-exp
   * @param into where to write; it must not overlap what is read, or itself
   */
  public void backward(
      DeviceStream stream,
      AttentionInputs inputs,
      AttentionResult result,
      AttentionResult resultGradient,
      AttentionGradients into) {
    new BackwardCall(stream, this, inputs, result, resultGradient).into(into).run();
  }

  /**
   * Validates a backward call and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what forward read
   * @param result what forward wrote, with the log-sum-exp
   * @param resultGradient the loss's gradient by the output and, optionally, by the log-sum-exp
   * @param into where to write; it must not overlap what is read, or itself
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepareBackward(
      DeviceStream stream,
      AttentionInputs inputs,
      AttentionResult result,
      AttentionResult resultGradient,
      AttentionGradients into) {
    return new BackwardCall(stream, this, inputs, result, resultGradient).into(into).prepare();
  }

  /**
   * Validates a backward call and says how it would run into packed gradients.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what forward read
   * @param result what forward wrote, with the log-sum-exp
   * @param resultGradient the loss's gradient by the output and, optionally, by the log-sum-exp
   * @return the kernel and, if it is the general one, why
   */
  public Plan explainBackward(
      DeviceStream stream,
      AttentionInputs inputs,
      AttentionResult result,
      AttentionResult resultGradient) {
    return new BackwardCall(stream, this, inputs, result, resultGradient).plan();
  }

  /** Objects are equal if they have the same options set to the same values. */
  @Override
  public boolean equals(Object other) {
    return other instanceof Attention that && causal == that.causal && options.equals(that.options);
  }

  @Override
  public int hashCode() {
    return 31 * options.hashCode() + Boolean.hashCode(causal);
  }

  /** {@return the options, such as "causal, window_left=1023"} */
  @Override
  public String toString() {
    StringJoiner text = new StringJoiner(", ").add(causal ? "causal" : "full");
    options.forEach(
        (option, value) -> text.add(option.name().toLowerCase(Locale.ROOT) + "=" + value));
    return text.toString();
  }

  void describe(flashattn_attention_args args) {
    options.forEach((option, value) -> option.set(args, value));
    args.options(bits() & ~Option.BACKWARD_BITS);
  }

  void describe(flashattn_backward_args args) {
    args.options(bits() & Option.BACKWARD_BITS);
  }

  private long bits() {
    long bits = causal ? FlashAttn.FLASHATTN_CAUSAL : 0;
    for (Option option : options.keySet()) {
      bits |= option.bit;
    }
    return bits;
  }

  /** Whether no query sees further back than so many keys before its own. */
  boolean staysWithin(int left) {
    return !options.containsKey(Option.DIAGONAL)
        && ((options.get(Option.WINDOW_LEFT) instanceof Long window && window <= left)
            || (options.get(Option.CHUNK) instanceof Integer chunk && chunk <= left + 1L));
  }

  /** A null value unsets the option. */
  private Attention with(Option option, Object value) {
    Map<Option, Object> more = new EnumMap<>(options);
    more.compute(option, (same, old) -> value);
    return new Attention(causal, more);
  }
}
