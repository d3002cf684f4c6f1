package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.Slots.Slot;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_backward_args;
import org.flashattn.peer.flashattn_merge_args;

/**
 * The tensors that attention writes, or their gradients. A call writes an optional one if there is
 * room for it here. Immutable: each {@code with} method returns a new object.
 *
 * <p>Messages call them {@code out}, {@code lse}, {@code row_max}, {@code row_sum} and {@code
 * probs}, and the gradients {@code d_out} and {@code d_lse}.
 */
public final class AttentionResult implements AutoCloseable {
  private final Slots slots;

  private AttentionResult(Slots slots) {
    this.slots = slots;
  }

  /**
   * {@return a result without the log-sum-exp}
   *
   * @param output of q's shape, but with Dv last; of q's type, or FP16 or BF16 if that has 8 bits
   */
  public static AttentionResult of(Tensor output) {
    return new AttentionResult(
        Slots.EMPTY.with(Slot.OUT, requireNonNull(output, "output is null")));
  }

  /**
   * {@return a result with the log-sum-exp, which backward needs}
   *
   * @param output as for {@link #of(Tensor)}
   * @param lse {@link DataType#FP32}, of q's shape without the last axis
   */
  public static AttentionResult of(Tensor output, Tensor lse) {
    return new AttentionResult(of(output).slots.with(Slot.LSE, lse));
  }

  /**
   * {@return this result with room for the two statistics of each softmax}
   *
   * @param rowMax {@link DataType#FP32}, of q's shape without the last axis
   * @param rowSum as rowMax
   */
  public AttentionResult withStatistics(Tensor rowMax, Tensor rowSum) {
    return new AttentionResult(slots.with(Slot.ROW_MAX, rowMax).with(Slot.ROW_SUM, rowSum));
  }

  /**
   * {@return this result with room for every probability} It needs the log-sum-exp too.
   *
   * @param probs [B, Hq, Sq, Sk] of the output's type. Where lengths are on the device, Sq or Sk is
   *     any number that no sequence exceeds
   */
  public AttentionResult withProbabilities(Tensor probs) {
    return new AttentionResult(slots.with(Slot.PROBS, probs));
  }

  /** {@return the weighted sum of the values for each query and head; 0 if it sees no key} */
  public Tensor output() {
    return slots.get(Slot.OUT);
  }

  /**
   * {@return ln(sum of e^score) for each query and head; negative infinity, or the head's sink, if
   * it sees no key}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor lse() {
    return slots.require(Slot.LSE, "this result", "AttentionResult.of(output, lse)");
  }

  /**
   * {@return the largest score or sink for each query and head; negative infinity if there is none}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor rowMax() {
    return slots.require(Slot.ROW_MAX, "this result", "withStatistics");
  }

  /**
   * {@return e^(lse - rowMax) for each query and head; 0 if it sees neither a key nor a sink}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor rowSum() {
    return slots.require(Slot.ROW_SUM, "this result", "withStatistics");
  }

  /**
   * {@return e^(score - lse) for each head, query and key, with the sign bit set where dropout
   * drops it} It is 0 where a key is hidden, and past a sequence's ends.
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor probabilities() {
    return slots.require(Slot.PROBS, "this result", "withProbabilities");
  }

  /** {@linkplain Tensor#close Closes} the tensors. */
  @Override
  public void close() {
    slots.close();
  }

  /** As what forward writes. */
  void describeAsOutput(flashattn_attention_args args, Operands operands) {
    args.out(slots.output(Slot.OUT, operands))
        .lse(slots.output(Slot.LSE, operands))
        .row_max(slots.output(Slot.ROW_MAX, operands))
        .row_sum(slots.output(Slot.ROW_SUM, operands))
        .probs(slots.output(Slot.PROBS, operands));
  }

  /** As what backward reads of forward's work. */
  void describeAsInput(flashattn_attention_args args, Operands operands) {
    args.out(slots.input(Slot.OUT, operands)).lse(slots.input(Slot.LSE, operands));
  }

  /** Returns the tensors, for an operation that writes only the output and the log-sum-exp. */
  Slots withoutExtras(String operation) {
    if (slots.has(Slot.ROW_MAX) || slots.has(Slot.PROBS)) {
      throw new IllegalArgumentException(
          "into has room for %s, which %s does not write; expected only out and lse"
              .formatted(slots.has(Slot.PROBS) ? "probs" : "row_max and row_sum", operation));
    }
    return slots;
  }

  /** As what a merge reads. */
  void describeAsParts(flashattn_merge_args args, Operands operands) {
    args.outs(operands.input("outs", output())).lses(operands.input("lses", slots.get(Slot.LSE)));
  }

  /** As the gradient that backward starts from. */
  void describeAsGradient(flashattn_backward_args args, Operands operands) {
    if (slots.has(Slot.ROW_MAX) || slots.has(Slot.PROBS)) {
      throw new IllegalArgumentException(
          "resultGradient has %s, which have no gradient; expected only d_out and d_lse"
              .formatted(
                  slots.has(Slot.PROBS)
                      ? "probabilities (probs)"
                      : "statistics (row_max and row_sum)"));
    }
    args.d_out(operands.input("d_out", output()))
        .d_lse(operands.input("d_lse", slots.get(Slot.LSE)));
  }
}
