package org.flashattn.distributed;

import java.util.List;
import java.util.function.Supplier;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * One call of plain attention: some of a shard's queries over some of a shard's keys.
 *
 * @param diagonal how far the first query lies after the first key, in the whole sequence
 * @param offsets those of the documents, if there are several; only on the diagonal
 */
record Block(Span queries, Span keys, long diagonal, List<Integer> offsets) {
  /** Tokens over themselves. */
  static Block onDiagonal(Span tokens, List<Integer> offsets) {
    return new Block(tokens, tokens, 0, offsets);
  }

  /** Each query is in just one such block, which therefore counts its sink. */
  boolean isOnDiagonal() {
    return diagonal == 0;
  }

  /** The inputs are whole shards, and {@code into} has just this block's queries. */
  void forward(Scratch scratch, Attention attention, ShardInputs inputs, Outputs into) {
    attention
        .diagonal(diagonal)
        .forward(scratch.stream(), select(scratch, inputs), into.map(this::laidOut).asResult());
  }

  /**
   * Finds this block's terms of the gradients, from the result over all keys.
   *
   * @param into has just this block's tokens; the other tensors are whole shards
   * @param dSinks gives room for a term, if the block counts sinks
   */
  void backward(
      Scratch scratch,
      Attention attention,
      ShardInputs inputs,
      Outputs result,
      Outputs gradient,
      AttentionGradients into,
      Supplier<Tensor> dSinks) {
    AttentionGradients room =
        AttentionGradients.of(laidOut(into.q()), laidOut(into.k()), laidOut(into.v()));
    boolean hasSinks = isOnDiagonal() && inputs.heads.sinks() != null;
    attention
        .diagonal(diagonal)
        .backward(
            scratch.stream(),
            select(scratch, inputs),
            result.map(this::queriesOf).asResult(),
            gradient.map(this::queriesOf).asResult(),
            hasSinks ? room.withSinks(dSinks.get()) : room);
  }

  private AttentionInputs select(Scratch scratch, ShardInputs inputs) {
    AttentionInputs selected =
        AttentionInputs.of(
            queriesOf(inputs.q), laidOut(keys.of(inputs.k)), laidOut(keys.of(inputs.v)));
    if (!offsets.isEmpty()) {
      Tensor cu = scratch.tensor(DataType.INT32, offsets.size());
      cu.copyFrom(offsets.stream().mapToInt(Integer::intValue).toArray());
      selected = selected.queryOffsets(cu).keyOffsets(cu);
    }
    return inputs.heads.countingSinks(isOnDiagonal()).addTo(selected);
  }

  private Tensor queriesOf(Tensor shard) {
    return laidOut(queries.of(shard));
  }

  /** A ragged call has no batch axis. */
  private Tensor laidOut(Tensor tensor) {
    return offsets.isEmpty() ? tensor : tensor.select(0, 0);
  }
}
