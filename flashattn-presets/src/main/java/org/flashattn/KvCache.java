package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.PagePool.Chain;

/**
 * The paged keys and values of all of a model's layers, under one page table. A step reserves room
 * through a {@link Batch}, then appends and attends in each layer:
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
  private final int layers;
  private final int pageSize;
  private final Allocations memory;
  private final CacheContents contents;

  // The stream's lock guards these, the sequences and the batches.
  private final PagePool pool;
  private final List<Batch> batches = new ArrayList<>();
  private boolean closed;

  KvCache(DeviceStream stream, CacheSettings settings, Allocations memory) {
    this.stream = stream;
    this.memory = memory;
    layers = settings.layers;
    pageSize = settings.pageSize;
    contents = settings.allocate(memory);
    pool = new PagePool(settings.pages, settings.pageSize);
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
    return stream.exclusively(() -> requireOpen().new Sequence(new Chain()));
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
          Chain chain = chainOf(sequence);
          leaveSteps(chain);
          return new Sequence(pool.fork(chain));
        });
  }

  /**
   * Drops a sequence's last tokens, and frees the pages that no sequence needs any more.
   *
   * @param sequence the one to shorten; it leaves the {@linkplain Batch step} that it is in
   * @param length how many tokens to keep, at most all
   */
  public void truncate(Sequence sequence, int length) {
    stream.runLocked(
        () -> {
          Chain chain = chainOf(sequence);
          requireWithin("length", length, 0, chain.length());
          leaveSteps(chain);
          pool.truncate(chain, length);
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
            sequence.freed = true;
          }
        });
  }

  /** {@return the tokens in a page} */
  public int pageSize() {
    return pageSize;
  }

  /** {@return how many pages no sequence holds} */
  public int availablePages() {
    return stream.exclusively(() -> requireOpen().pool.freePages());
  }

  /**
   * {@return how many more tokens the cache can take for a sequence, if no other grows}
   *
   * @param sequence the one to ask about
   */
  public long availableTokens(Sequence sequence) {
    return stream.exclusively(() -> pool.room(chainOf(sequence)));
  }

  /**
   * {@return where some of a sequence's tokens lie, as {@link AttentionInputs#indices} takes them}
   * They are the same in every layer. Ask after a step's {@link Batch#extend}, which moves the
   * tokens of a shared page that it copies. On the device, use {@link Batch#pageTable} instead.
   *
   * @param sequence the one to ask about
   * @param tokens each below the sequence's length; a negative one gives -1, which is skipped
   * @throws IllegalStateException if the pages hold more tokens than an int can number
   */
  public int[] slots(Sequence sequence, int... tokens) {
    requireNonNull(tokens, "tokens is null");
    return stream.exclusively(() -> pool.slots(chainOf(sequence), tokens));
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
    int width = pool.pagesFor(requireWithin("maxLength", maxLength, 1, FLASHATTN_MAX_COUNT));
    requireWithin("maxSequences", maxSequences, 1, FLASHATTN_MAX_COUNT / Math.max(width, 2));
    StepLimits limits = new StepLimits(maxSequences, maxTokens, maxLength);
    return stream.exclusively(
        () -> {
          requireOpen();
          Batch batch = Allocations.allOrNone(stream, tensors -> new Batch(tensors, limits));
          batches.add(batch);
          return batch;
        });
  }

  /**
   * Frees the pages and the batches, once the device's queued work is done. The tensors of {@link
   * KvCacheBuilder#quantization} and {@link KvCacheBuilder#summaryWeights} stay open. Closing twice
   * does nothing.
   *
   * @throws IllegalStateException while a graph is being captured; the cache then stays open
   */
  @Override
  public void close() {
    stream.runLocked(
        () -> {
          memory.close();
          closed = true;
          List.copyOf(batches).forEach(Batch::close);
        });
  }

  private KvCache requireOpen() {
    stream.requireOpen();
    if (closed) {
      throw new AlreadyClosedException("the cache is closed");
    }
    return this;
  }

  private Sequence own(Sequence sequence) {
    if (requireNonNull(sequence, "sequence is null").cache() != requireOpen()) {
      throw new IllegalArgumentException("sequence is of another cache; expected one of this");
    }
    return sequence;
  }

  private Chain chainOf(Sequence sequence) {
    if (own(sequence).freed) {
      throw new AlreadyClosedException("the sequence has been freed");
    }
    return sequence.chain;
  }

  /** Comes before a chain shares or gives up pages that a batch's calls could still write. */
  private void leaveSteps(Chain chain) {
    for (Batch batch : batches) {
      Integer row = batch.rows.get(chain);
      if (row != null) {
        batch.tensors.revoke(row);
        batch.rows.remove(chain);
      }
    }
  }

  /** One request's tokens in a cache. It holds its pages until {@link KvCache#free}. */
  public final class Sequence {
    private final Chain chain;
    private boolean freed;

    private Sequence(Chain chain) {
      this.chain = chain;
    }

    /** {@return the number of tokens, those that {@link Batch#extend} has reserved included} */
    public int length() {
      return stream.exclusively(() -> chainOf(this).length());
    }

    private KvCache cache() {
      return KvCache.this;
    }
  }

  /**
   * The offsets, lengths and page table of one step at a time, at fixed addresses on the device.
   * Calls that are prepared from its inputs, and graphs of them, serve every step.
   *
   * <p>A step lasts from {@link #extend} until the next one. A sequence that is forked, truncated
   * or freed leaves the step, and the others go on. Queue the calls that it needs before that; they
   * need not have finished. A later call touches none of its pages, and reports its {@code k_len}
   * as {@linkplain BadDataException bad data}. During graph capture, starting or leaving a step
   * throws {@link IllegalStateException}.
   */
  public final class Batch implements AutoCloseable {
    private final StepLimits limits;
    private final Allocations allocations;
    private final StepTensors tensors;
    private final Eraser eraser;
    // The row of each sequence that is still in the step.
    private Map<Chain, Integer> rows = new HashMap<>();

    private Batch(Allocations allocations, StepLimits limits) {
      this.limits = limits;
      this.allocations = allocations;
      tensors =
          new StepTensors(allocations, limits.maxSequences(), pool.pagesFor(limits.maxLength()));
      eraser = new Eraser(stream, allocations, contents, tensors::appendInputs);
    }

    /**
     * Starts a step: reserves room for new tokens, copies the shared pages that they fall in, and
     * advances the lengths. It does not wait for a GPU. In each layer the new tokens are stored as
     * zeros until its append has run, so they never show another sequence's.
     *
     * @param sequences distinct sequences, in the order of their tokens in the step's tensors
     * @param newTokens how many tokens each one gains, possibly none
     * @throws KvCacheFullException if there is no room for all of them
     */
    public void extend(List<Sequence> sequences, int... newTokens) {
      List<Sequence> given = new ArrayList<>(requireNonNull(sequences, "sequences is null"));
      int[] tokens = requireNonNull(newTokens, "newTokens is null").clone();
      stream.runLocked(
          () -> {
            requireOpen();
            List<Chain> chains = given.stream().map(KvCache.this::chainOf).toList();
            Map<Chain, Integer> admitted = limits.admit(chains, tokens);
            pool.requireRoom(chains, tokens);
            // The last thing that can be refused, as it is during capture.
            tensors.uploadCounts(chains, tokens);
            rows = admitted;
            pool.grow(chains, tokens).forEach(contents::copy);
            tensors.uploadPages(chains);
            eraser.erase(chains, tokens);
          });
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
      requireLayer(layer);
      if (contents.isLatent()) {
        throw new IllegalStateException("the cache is latent; expected no newValues");
      }
      requireRows("newKeys", newKeys);
      requireRows("newValues", newValues);
      return tensors.appendInputs(contents, layer, newKeys, newValues);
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
      requireLayer(layer);
      if (!contents.isLatent()) {
        throw new IllegalStateException("the cache is not latent; expected newValues too");
      }
      requireRows("newKeys", newKeys);
      return tensors.appendInputs(contents, layer, newKeys, /* newValues= */ null);
    }

    /**
     * {@return the inputs for attention over one layer, with the lengths after the step's append}
     *
     * @param layer the layer, from 0
     * @param q [tokens, Hq, head size], of the cache's type unless that is an 8-bit one; rows
     *     beyond a step's tokens are ignored. For a latent cache it may lack the channels that
     *     {@link AttentionInputs#rotaryQueries} adds
     * @throws IllegalArgumentException if q has fewer rows than the current step has tokens
     */
    public AttentionInputs attentionInputs(int layer, Tensor q) {
      requireLayer(layer);
      requireRows("q", q);
      return tensors.attentionInputs(contents, layer, q);
    }

    /**
     * {@return a read-only view of the page table, for kernels of the caller's} Row b is that of
     * the step's sequence b, whose token t has the {@linkplain KvCache#slots slot} table[b, t /
     * page size] * page size + t % page size. The entries beyond a sequence's pages hold anything.
     * It is {@link DataType#INT32} [most sequences, pages for the greatest length].
     */
    public Tensor pageTable() {
      stream.runLocked(this::requireOpen);
      return tensors.table();
    }

    /**
     * {@return a read-only view of where each sequence's new tokens start, and the last one's end}
     * It is {@link DataType#INT32} [most sequences + 1].
     */
    public Tensor queryOffsets() {
      stream.runLocked(this::requireOpen);
      return tensors.offsets();
    }

    /**
     * {@return a read-only view of the lengths, the step's new tokens included} It is {@link
     * DataType#INT32} [most sequences], with 0 in the rows that the step leaves unused, and -1 for
     * a sequence that has left it.
     */
    public Tensor keyLengths() {
      stream.runLocked(this::requireOpen);
      return tensors.lengths();
    }

    /**
     * Frees the batch's tensors, once the device's queued work is done. Its sequences stay in the
     * cache. Closing twice does nothing.
     *
     * @throws IllegalStateException while a graph is being captured; the batch then stays open
     */
    @Override
    public void close() {
      stream.runLocked(
          () -> {
            allocations.close();
            eraser.close();
            batches.remove(this);
          });
    }

    private void requireOpen() {
      if (!KvCache.this.requireOpen().batches.contains(this)) {
        throw new AlreadyClosedException("the batch is closed");
      }
    }

    private void requireLayer(int layer) {
      stream.runLocked(this::requireOpen);
      requireWithin("layer", layer, 0, layers - 1);
    }

    private void requireRows(String name, Tensor tensor) {
      long[] shape = requireNonNull(tensor, name + " is null").shape();
      int tokens = stream.exclusively(() -> rows.isEmpty() ? 0 : tensors.tokens());
      // The call itself refuses any other rank.
      if (shape.length == 3 && shape[0] < tokens) {
        throw new IllegalArgumentException(
            "%s has %s rows; expected at least the step's %s tokens"
                .formatted(name, shape[0], tokens));
      }
    }
  }
}
