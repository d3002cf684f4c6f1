package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.Slots.Slot;

/** What the shapes of attention's inputs say about its sequences, before the core has seen them. */
final class Extents {
  private final Slots slots;
  private final Tensor q;
  private final Tensor k;

  /** Refuses only what keeps the sizes from being read. */
  Extents(AttentionInputs inputs) {
    slots = requireNonNull(inputs, "inputs is null").slots();
    q = require("q", Slot.Q, hasRaggedQueries() ? 3 : 4);
    k = require("k", Slot.K, slots.has(Slot.CU_K) ? 3 : 4);
  }

  boolean hasRaggedQueries() {
    return slots.has(Slot.CU_Q);
  }

  long sequences() {
    return hasRaggedQueries() ? Math.max(require("cu_q", Slot.CU_Q, 1).size(0) - 1, 0) : q.size(0);
  }

  /** The most that a sequence can have. */
  long queries() {
    return q.size(-3);
  }

  /** The most that a sequence can have. */
  long keys() {
    long pages = slots.has(Slot.PAGE_TABLE) ? require("page_table", Slot.PAGE_TABLE, 2).size(1) : 1;
    return (long) Math.min((double) pages * k.size(-3), Integer.MAX_VALUE);
  }

  long queryHeads() {
    return q.size(-2);
  }

  long keyHeads() {
    return k.size(-2);
  }

  /** With the last axis counted in channels. */
  long[] keyShape() {
    long[] shape = k.shape();
    shape[shape.length - 1] *= k.type().channels();
    return shape;
  }

  private Tensor require(String name, Slot slot, int rank) {
    Tensor tensor = slots.get(slot);
    if (tensor.rank() != rank) {
      throw new IllegalArgumentException(
          "%s is %s; expected rank %s".formatted(name, tensor, rank));
    }
    return tensor;
  }
}
