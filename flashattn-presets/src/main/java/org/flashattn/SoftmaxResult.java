package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.Slots.Slot;

/**
 * The tensors that a {@link Softmax} writes. Immutable.
 *
 * <p>Messages call them {@code probs} and {@code lse}, or {@code old_probs} and {@code old_lse}
 * where they are being extended.
 */
public final class SoftmaxResult implements AutoCloseable {
  private final Slots slots;

  private SoftmaxResult(Slots slots) {
    this.slots = slots;
  }

  /**
   * {@return a result without the log-sum-exp}
   *
   * @param probabilities [..., columns] of the scores' type
   */
  public static SoftmaxResult of(Tensor probabilities) {
    return new SoftmaxResult(
        Slots.EMPTY.with(Slot.PROBS, requireNonNull(probabilities, "probabilities is null")));
  }

  /**
   * {@return a result with the log-sum-exp, which extending it needs}
   *
   * @param probabilities [..., columns] of the scores' type
   * @param lse {@link DataType#FP32}, of that shape without the last axis
   */
  public static SoftmaxResult of(Tensor probabilities, Tensor lse) {
    return new SoftmaxResult(of(probabilities).slots.with(Slot.LSE, lse));
  }

  /** {@return e^(scale * score - lse) for each row and column; 0 where a column is hidden} */
  public Tensor probabilities() {
    return slots.get(Slot.PROBS);
  }

  /**
   * {@return ln(sum of e^(scale * score)) for each row; negative infinity if it sees nothing}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor lse() {
    return slots.require(Slot.LSE, "this result", "SoftmaxResult.of(probabilities, lse)");
  }

  /** {@linkplain Tensor#close Closes} the tensors. */
  @Override
  public void close() {
    slots.close();
  }

  Slots slots() {
    return slots;
  }
}
