package org.flashattn;

import static java.util.Objects.requireNonNull;

/**
 * The tensors of a {@link Rotary} embedding on its own. Immutable: each method returns a new
 * object. Messages call the rotated tensor {@code q}.
 */
public final class RotaryInputs {
  private final Tensor q;
  // Null if the tokens stand at their places in their sequences.
  private final Tensor positions;
  // Null if they are not trees of drafts.
  private final Tensor parents;
  // A step's offsets and the lengths before it; null outside a step.
  private final Tensor offsets;
  private final Tensor lengths;
  private final long maxLength;

  RotaryInputs(Tensor q, Tensor offsets, Tensor lengths, long maxLength) {
    this(q, /* positions= */ null, /* parents= */ null, offsets, lengths, maxLength);
  }

  private RotaryInputs(
      Tensor q, Tensor positions, Tensor parents, Tensor offsets, Tensor lengths, long maxLength) {
    boolean fits = q.rank() == 3 || (q.rank() == 4 && offsets == null);
    if (!fits || !q.type().isFloating()) {
      throw new IllegalArgumentException(
          "q is %s; expected FP32, FP16 or BF16 [tokens, heads, head size]%s"
              .formatted(q, offsets == null ? ", or with a batch in front" : ""));
    }
    this.q = q;
    this.positions = positions;
    this.parents = parents;
    this.offsets = offsets;
    this.lengths = lengths;
    this.maxLength = maxLength;
  }

  /**
   * {@return a tensor to be rotated in place, whose token i stands at position i}
   *
   * @param q queries or keys, [B, S, H, D] or [tokens, H, D], in FP16, BF16 or FP32
   */
  public static RotaryInputs of(Tensor q) {
    return new RotaryInputs(requireNonNull(q, "q is null"), null, null, 0);
  }

  /**
   * {@return these inputs with other positions}
   *
   * @param positions {@link DataType#INT32} [B, S] or [tokens]: each token's row of cos and sin
   */
  public RotaryInputs positions(Tensor positions) {
    requireNonNull(positions, "positions is null");
    return new RotaryInputs(q, positions, parents, offsets, lengths, maxLength);
  }

  /**
   * {@return these inputs with each token at its depth in a tree of drafts} Not with {@link
   * #positions}.
   *
   * @param parents as for {@link AppendInputs#parents}
   */
  public RotaryInputs parents(Tensor parents) {
    requireNonNull(parents, "parents is null");
    return new RotaryInputs(q, positions, parents, offsets, lengths, maxLength);
  }

  /**
   * An append rotates its queries in place. This one has a single head of zeros as its new keys,
   * and every entry of its page table is one page that nothing reads.
   */
  AppendInputs asAppend(Blanks blanks) {
    boolean addsBatch = offsets == null && q.rank() == 3;
    Tensor queries = addsBatch ? withBatch(q) : q;
    long[] keys = queries.shape();
    keys[keys.length - 2] = 1;
    Tensor before = lengths != null ? lengths : blanks.zeros(DataType.INT32, queries.size(0));
    long entries = Math.max(maxLength, queries.size(-3)) / Blanks.PAGE_SIZE + 1;
    AppendInputs inputs =
        AppendInputs.latent(blanks.zeros(q.type(), keys), blanks.page(q.type(), q.size(-1)), before)
            .pageTable(blanks.zeros(DataType.INT32, before.size(0), entries))
            .queries(queries);
    inputs = offsets == null ? inputs : inputs.queryOffsets(offsets);
    inputs = parents == null ? inputs : inputs.parents(addsBatch ? withBatch(parents) : parents);
    return positions == null
        ? inputs
        : inputs.positions(addsBatch ? withBatch(positions) : positions);
  }

  private static Tensor withBatch(Tensor tensor) {
    long[] shape = new long[tensor.rank() + 1];
    shape[0] = 1;
    System.arraycopy(tensor.shape(), 0, shape, 1, tensor.rank());
    return tensor.broadcast(shape);
  }
}
