package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;

/**
 * The paged keys and values of all of a model's layers. A step reserves room through a {@link
 * Batch}, then appends and attends in each layer:
 *
 * <pre>{@code
 * batch.extend(List.of(prompt, decoding), 300, 1);
 * for (int layer = 0; layer < layers; layer++) {
 *   append.run(stream, batch.appendInputs(layer, newKeys, newValues).queries(q));
 *   try (AttentionResult result = attention.forward(stream, batch.attentionInputs(layer, q))) {
 *     // ...
 *   }
 * }
 * }</pre>
 *
 * <p>Run these calls, and graphs of them, on the cache's stream: its own uploads and copies are
 * queued there. A refused call changes nothing. A freed sequence, like a closed cache or batch,
 * throws {@link AlreadyClosedException}.
 */
public final class KvCache implements AutoCloseable {
  private final DeviceStream stream;
  private final Allocations memory;
  private final CacheLayers layers;
  private final SequenceTransfer transfer;

  // The stream's lock guards these, and the sequences.
  private final PagePools pools;
  private final PrefixIndex prefixes;
  private final List<Step> steps = new ArrayList<>();
  private boolean closed;

  KvCache(DeviceStream stream, CacheSettings settings, Allocations memory) {
    this.stream = stream;
    this.memory = memory;
    layers = new CacheLayers(settings, memory);
    transfer = new SequenceTransfer(stream, layers);
    pools = layers.pools();
    prefixes = new PrefixIndex(pools, layers.pageSize());
  }

  /**
   * {@return a builder, which needs at least the layers, heads, head size, type and pages}
   *
   * @param stream the stream that owns the cache's memory and runs its work
   */
  public static KvCacheBuilder builder(DeviceStream stream) {
    return new KvCacheBuilder(requireNonNull(stream, "stream is null"));
  }

  /** {@return a new, empty sequence, which holds no page yet} */
  public Sequence add() {
    return whileOpen(() -> new Sequence(pools.open(0, /* scope= */ null, 0)));
  }

  /**
   * {@return a new sequence that starts with the longest {@linkplain #remember remembered} prefix
   * of a prompt} Its {@linkplain Sequence#length length} says how many tokens that is: whole pages,
   * and never the last token, whose logits are still needed. Extend it by the others.
   *
   * @param scope only sequences of an equal scope share prefixes. Let it name the tenant, and all
   *     that keys depend on besides the ids, such as an adapter or an image
   * @param tokenIds the prompt
   */
  public Sequence addPrompt(String scope, int[] tokenIds) {
    requireNonNull(scope, "scope is null");
    int[] ids = requireNonNull(tokenIds, "tokenIds is null").clone();
    return whileOpen(() -> new Sequence(prefixes.start(scope, ids)));
  }

  /**
   * Lets later sequences of the same scope start with a sequence's whole pages. Once no sequence
   * holds these they count as available, and the least recently used are evicted when no other page
   * is free. On a GPU, first wait for the step, since only that reports bad data in its appends.
   *
   * @param sequence one with a {@linkplain #addPrompt(String, int[]) scope}; it leaves the
   *     {@linkplain Batch step} that it is in
   * @param tokenIds the ids of its tokens, from the first. Those beyond its length are ignored
   * @throws IllegalStateException if these tokens were not {@linkplain Batch#markAppended appended}
   *     in every layer
   */
  public void remember(Sequence sequence, int[] tokenIds) {
    int[] ids = requireNonNull(tokenIds, "tokenIds is null").clone();
    stream.runLocked(
        () -> {
          SequenceState state = stateOf(sequence);
          prefixes.requireAddable(state, ids);
          leaveSteps(state);
          prefixes.add(state, ids);
        });
  }

  /**
   * Drops the remembered prefixes of a scope. Its sequences keep their tokens.
   *
   * @param scope as given to {@link #addPrompt(String, int[])}
   */
  public void forget(String scope) {
    requireNonNull(scope, "scope is null");
    stream.runLocked(() -> requireOpen().prefixes.forget(scope));
  }

  /**
   * Copies a sequence to host memory, with its scope. On a GPU the copy is only queued, and the
   * sequence may be changed or freed at once. Of a layer with a window it takes only the tokens
   * that the next step needs.
   *
   * @param sequence the one to copy, which stays in the cache
   * @return the copy, which is yours to close
   * @throws IllegalStateException while a graph is being captured
   */
  public SavedSequence save(Sequence sequence) {
    return stream.exclusively(() -> transfer.save(stateOf(sequence)));
  }

  /**
   * Copies a saved sequence to pages of its own. On a GPU the copy is only queued, and the saved
   * sequence may be closed at once. Only comparing another cache's fixed scales waits for the
   * stream.
   *
   * @param saved the copy, which stays open
   * @return a new sequence with its tokens and scope
   * @throws IllegalArgumentException if it is of a cache with other layers or other fixed scales
   * @throws KvCacheFullException if there is no room for it
   * @throws IllegalStateException while a graph is being captured
   */
  public Sequence restore(SavedSequence saved) {
    requireNonNull(saved, "saved is null");
    return whileOpen(() -> new Sequence(transfer.restore(saved)));
  }

  /**
   * {@return a new sequence with the same tokens} The two share their pages, so this takes none. A
   * shared page is copied when one of them is extended into it.
   *
   * @param sequence the one to copy; it leaves the {@linkplain Batch step} that it is in
   */
  public Sequence fork(Sequence sequence) {
    return stream.exclusively(
        () -> {
          SequenceState state = stateOf(sequence);
          leaveSteps(state);
          return new Sequence(pools.fork(state));
        });
  }

  /**
   * Drops a sequence's last tokens, and frees the pages that no sequence needs any more.
   *
   * @param sequence the one to shorten; it leaves the {@linkplain Batch step} that it is in
   * @param length how many tokens to keep, at most all. If a layer has a window, a length before
   *     the last step and its {@link CacheLayerBuilder#rollback} may be refused, unless it is 0
   */
  public void truncate(Sequence sequence, int length) {
    stream.runLocked(
        () -> {
          SequenceState state = stateOf(sequence);
          pools.requireTruncation(state, length);
          leaveSteps(state);
          pools.truncate(state, length);
        });
  }

  /**
   * Ends a sequence, and frees the pages that no other shares. Freeing twice does nothing.
   *
   * @param sequence the one to free; it leaves the {@linkplain Batch step} that it is in
   */
  public void free(Sequence sequence) {
    stream.runLocked(
        () -> {
          if (!own(sequence).freed) {
            truncate(sequence, 0);
            sequence.state.freed = true;
          }
        });
  }

  /** {@return the tokens in a page} */
  public int pageSize() {
    return layers.pageSize();
  }

  /** {@return how many pages no sequence holds, in the layer that has the fewest} */
  public int availablePages() {
    return whileOpen(pools::availablePages);
  }

  /**
   * {@return how many of one layer's pages no sequence holds}
   *
   * @param layer the layer, from 0
   */
  public int availableLayerPages(int layer) {
    return whileOpen(() -> pools.get(layers.poolOf(layer)).availablePages());
  }

  /**
   * {@return how many more tokens the cache can take for a sequence in one step, if no other grows}
   *
   * @param sequence the one to ask about
   */
  public long availableTokens(Sequence sequence) {
    return stream.exclusively(() -> pools.room(stateOf(sequence)));
  }

  /**
   * {@return where some of a sequence's tokens lie, as {@link AttentionInputs#indices} takes them}
   * They are the same in every layer. Ask after a step's {@link Batch#extend}, which moves the
   * tokens of a shared page that it copies. On the device, use {@link Batch#pageTable} instead.
   *
   * @param sequence the one to ask about
   * @param tokens each below the sequence's length; a negative one gives -1, which is skipped
   * @throws IllegalStateException if the pages hold more tokens than an int can number, or the
   *     layers differ in their windows
   */
  public int[] slots(Sequence sequence, int... tokens) {
    return slots(layers.anyLayer("a layer for slots"), sequence, tokens);
  }

  /**
   * {@return the {@linkplain #slots(Sequence, int...) slots} in one layer}
   *
   * @param layer the layer, from 0
   * @param sequence the one to ask about
   * @param tokens none of them on a page that the layer has given back
   */
  public int[] slots(int layer, Sequence sequence, int... tokens) {
    requireNonNull(tokens, "tokens is null");
    int pool = layers.poolOf(layer);
    return stream.exclusively(
        () -> pools.get(pool).slots(stateOf(sequence).chains.get(pool), tokens));
  }

  /**
   * Allocates a batch, which starts out with no sequence.
   *
   * @param maxSequences the most sequences in a step
   * @param maxTokens the most new tokens in a step, over all of its sequences
   * @param maxLength the most tokens of one sequence after a step
   * @return the batch, freed when it, the cache or the stream is closed
   */
  public Batch newBatch(int maxSequences, int maxTokens, int maxLength) {
    requireWithin("maxTokens", maxTokens, 1, FLASHATTN_MAX_COUNT);
    int width =
        pools.get(0).pagesFor(requireWithin("maxLength", maxLength, 1, FLASHATTN_MAX_COUNT));
    requireWithin("maxSequences", maxSequences, 1, FLASHATTN_MAX_COUNT / Math.max(width, 2));
    StepLimits limits = new StepLimits(maxSequences, maxTokens, maxLength);
    return whileOpen(
        () -> {
          Step step =
              Allocations.allOrNone(stream, tensors -> new Step(stream, layers, limits, tensors));
          steps.add(step);
          return new Batch(step);
        });
  }

  /**
   * Closes the pages and the batches, as {@link Tensor#close} does: queued work is safe. The
   * tensors of {@link KvCacheBuilder#quantization} and {@link KvCacheBuilder#summaryWeights} stay
   * open. Closing twice does nothing.
   *
   * @throws IllegalStateException while a graph is being captured; the cache then stays open
   */
  @Override
  public void close() {
    stream.runLocked(
        () -> {
          memory.close();
          closed = true;
          steps.forEach(Step::close);
          steps.clear();
        });
  }

  private KvCache requireOpen() {
    stream.requireOpen();
    if (closed) {
      throw new AlreadyClosedException("the cache is closed");
    }
    return this;
  }

  private <T> T whileOpen(Supplier<T> action) {
    return stream.exclusively(
        () -> {
          requireOpen();
          return action.get();
        });
  }

  private SequenceState own(Sequence sequence) {
    if (requireNonNull(sequence, "sequence is null").cache() != requireOpen()) {
      throw new IllegalArgumentException("sequence is of another cache; expected one of this");
    }
    return sequence.state;
  }

  private SequenceState stateOf(Sequence sequence) {
    if (own(sequence).freed) {
      throw new AlreadyClosedException("the sequence has been freed");
    }
    return sequence.state;
  }

  private void leaveSteps(SequenceState sequence) {
    steps.forEach(step -> step.dismiss(sequence));
  }

  /** One request's tokens in a cache. It holds its pages until {@link KvCache#free}. */
  public final class Sequence {
    private final SequenceState state;

    private Sequence(SequenceState state) {
      this.state = state;
    }

    /** {@return the number of tokens, those that {@link Batch#extend} has reserved included} */
    public int length() {
      return stream.exclusively(() -> stateOf(this).length());
    }

    private KvCache cache() {
      return KvCache.this;
    }
  }

  /**
   * The offsets, lengths and page table of one step at a time, at fixed addresses on the device.
   * Calls that are prepared from its inputs, and graphs of them, serve every step.
   *
   * <p>A step lasts from {@link #extend} until the next one. A sequence that is forked, truncated,
   * remembered or freed leaves the step, and the others go on. So does one that gives back pages
   * behind a window in another batch's step. Queue the calls that it needs before that; they need
   * not have finished. A later call touches none of its pages, and reports its {@code k_len} as
   * {@linkplain BadDataException bad data}. During graph capture, starting or leaving a step throws
   * {@link IllegalStateException}.
   */
  public final class Batch implements AutoCloseable {
    private final Step step;

    private Batch(Step step) {
      this.step = step;
    }

    /**
     * Starts a step: gives back the pages behind any window, reserves room for new tokens, copies
     * the shared pages that they fall in, and advances the lengths. It does not wait for a GPU. In
     * each layer the new tokens are stored as zeros until its append has run, so they never show
     * another sequence's.
     *
     * @param sequences distinct sequences, in the order of their tokens in the step's tensors
     * @param newTokens how many tokens each one gains, possibly none
     * @throws KvCacheFullException if there is no room for all of them in every layer
     */
    public void extend(List<Sequence> sequences, int... newTokens) {
      List<Sequence> given = new ArrayList<>(requireNonNull(sequences, "sequences is null"));
      int[] tokens = requireNonNull(newTokens, "newTokens is null").clone();
      stream.runLocked(
          () -> step().extend(given.stream().map(KvCache.this::stateOf).toList(), tokens, steps));
    }

    /**
     * Keeps one path through a sequence's drafts, and drops its other new tokens. The kept ones
     * move together in every layer, with their scales, and summaries follow. Keys are not rotated
     * again, so append the drafts with their {@linkplain AppendInputs#parents parents}. It does not
     * wait for a GPU.
     *
     * @param sequence one that is in the step, which it leaves
     * @param path ascending numbers among its new tokens, from 0; possibly none
     */
    public void accept(Sequence sequence, int... path) {
      int[] kept = requireNonNull(path, "path is null").clone();
      stream.runLocked(() -> step().accept(stateOf(sequence), kept, steps));
    }

    /**
     * Says that the step's appends have been queued in every layer, as {@link KvCache#remember}
     * requires. Call it after launching a graph of them. The cache notices by itself those that are
     * run from Java on its stream.
     */
    public void markAppended() {
      stream.runLocked(() -> step().markAppended());
    }

    /**
     * {@return the inputs that append a step's tokens to one layer}
     *
     * @param layer the layer, from 0
     * @param newKeys [tokens, heads, head size]; rows beyond a step's tokens are ignored
     * @param newValues [tokens, heads, value size]
     * @throws IllegalArgumentException if either has fewer rows than the current step has tokens
     * @throws IllegalStateException if the cache is a latent one
     */
    public AppendInputs appendInputs(int layer, Tensor newKeys, Tensor newValues) {
      return stream.exclusively(
          () -> step().appendInputs(layer, newKeys, newValues, /* latent= */ false));
    }

    /**
     * {@return the inputs that append a step's tokens to one layer of a {@linkplain
     * KvCacheBuilder#latent latent} cache}
     *
     * @param layer the layer, from 0
     * @param newKeys [tokens, heads, head size]; rows beyond a step's tokens are ignored
     * @throws IllegalArgumentException if it has fewer rows than the current step has tokens
     * @throws IllegalStateException if the cache is not a latent one
     */
    public AppendInputs appendInputs(int layer, Tensor newKeys) {
      return stream.exclusively(
          () -> step().appendInputs(layer, newKeys, /* newValues= */ null, /* latent= */ true));
    }

    /**
     * {@return the inputs for attention over one layer, with the lengths after the step's append}
     * If neighbours in the current step share pages, they imply {@link Attention#sharedPrefix}. A
     * prepared call or a graph keeps that choice, and is right in every step either way.
     *
     * @param layer the layer, from 0
     * @param q [tokens, Hq, head size], of the cache's type unless that is an 8-bit one; rows
     *     beyond a step's tokens are ignored. For a latent cache it may lack the channels that
     *     {@link AttentionInputs#rotaryQueries} adds
     * @throws IllegalArgumentException if q has fewer rows than the current step has tokens
     */
    public AttentionInputs attentionInputs(int layer, Tensor q) {
      return stream.exclusively(() -> step().attentionInputs(layer, q));
    }

    /**
     * {@return the inputs that rotate a step's queries to their tokens' places, without an append}
     *
     * @param q [tokens, Hq, head size]; rows beyond a step's tokens are left alone
     * @throws IllegalArgumentException if q has fewer rows than the current step has tokens
     */
    public RotaryInputs rotaryInputs(Tensor q) {
      return stream.exclusively(() -> step().rotaryInputs(q));
    }

    /**
     * {@return a read-only view of the page table, for kernels of the caller's} Row b is that of
     * the step's sequence b, whose token t has the {@linkplain KvCache#slots slot} table[b, t /
     * page size] * page size + t % page size. The entries beyond a sequence's pages hold anything.
     * It is {@link DataType#INT32} [most sequences, pages for the greatest length].
     *
     * @throws IllegalStateException if the layers differ in their windows
     */
    public Tensor pageTable() {
      return layerPageTable(layers.anyLayer("layerPageTable"));
    }

    /**
     * {@return the {@linkplain #pageTable() page table} of one layer} The entries of pages that it
     * has given back hold -1.
     *
     * @param layer the layer, from 0
     */
    public Tensor layerPageTable(int layer) {
      return stream.exclusively(() -> step().tensors().table(layers.poolOf(layer)));
    }

    /**
     * {@return a read-only view of where each sequence's new tokens start, and the last one's end}
     * It is {@link DataType#INT32} [most sequences + 1].
     */
    public Tensor queryOffsets() {
      return stream.exclusively(() -> step().tensors().offsets());
    }

    /**
     * {@return a read-only view of the lengths, the step's new tokens included} It is {@link
     * DataType#INT32} [most sequences], with 0 in the rows that the step leaves unused, and -1 for
     * a sequence that has left it.
     */
    public Tensor keyLengths() {
      return stream.exclusively(() -> step().tensors().lengths());
    }

    /**
     * Closes the batch's tensors, as {@link Tensor#close} does: queued work is safe. Its sequences
     * stay in the cache. Closing twice does nothing.
     *
     * @throws IllegalStateException while a graph is being captured; the batch then stays open
     */
    @Override
    public void close() {
      stream.runLocked(
          () -> {
            step.close();
            steps.remove(step);
          });
    }

    private Step step() {
      if (!requireOpen().steps.contains(step)) {
        throw new AlreadyClosedException("the batch is closed");
      }
      return step;
    }
  }
}
