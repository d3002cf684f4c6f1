package org.flashattn;

import org.flashattn.Slots.Slot;
import org.flashattn.peer.flashattn_backward_args;

/**
 * The tensors that {@linkplain Attention#backward backward} writes. It overwrites them, and gives 0
 * for tokens that are part of no sequence. Immutable.
 *
 * <p>Messages call them {@code dq}, {@code dk}, {@code dv}, {@code d_sinks} and {@code d_bias}.
 */
public final class AttentionGradients implements AutoCloseable {
  private final Slots slots;

  private AttentionGradients(Slots slots) {
    this.slots = slots;
  }

  /**
   * {@return room for the gradients} They may be slices of one packed buffer.
   *
   * @param dq of q's type and shape
   * @param dk of k's type and shape
   * @param dv of v's type and shape
   */
  public static AttentionGradients of(Tensor dq, Tensor dk, Tensor dv) {
    return new AttentionGradients(
        Slots.EMPTY.with(Slot.DQ, dq).with(Slot.DK, dk).with(Slot.DV, dv));
  }

  /**
   * {@return these gradients with room for that of the {@linkplain AttentionInputs#sinks sinks}}
   *
   * @param dSinks {@link DataType#FP32} [Hq]
   */
  public AttentionGradients withSinks(Tensor dSinks) {
    return new AttentionGradients(slots.with(Slot.D_SINKS, dSinks));
  }

  /**
   * {@return these gradients with room for that of the {@linkplain AttentionInputs#bias bias}}
   *
   * @param dBias {@link DataType#FP32}, of the bias's shape
   */
  public AttentionGradients withBias(Tensor dBias) {
    return new AttentionGradients(slots.with(Slot.D_BIAS, dBias));
  }

  /** {@return the gradient of the queries} */
  public Tensor q() {
    return slots.get(Slot.DQ);
  }

  /** {@return the gradient of the keys, summed over the query heads that share each} */
  public Tensor k() {
    return slots.get(Slot.DK);
  }

  /** {@return the gradient of the values, summed over the query heads that share each} */
  public Tensor v() {
    return slots.get(Slot.DV);
  }

  /**
   * {@return the gradient of the sinks, summed over all queries}
   *
   * @throws IllegalStateException if these gradients were made without it
   */
  public Tensor sinks() {
    return slots.require(Slot.D_SINKS, "this set of gradients", "withSinks");
  }

  /**
   * {@return the gradient of the bias, summed over its axes of 1} It is 0 where a key is hidden.
   *
   * @throws IllegalStateException if these gradients were made without it
   */
  public Tensor bias() {
    return slots.require(
        Slot.D_BIAS, "this set of gradients", "Attention.biasGradient or withBias");
  }

  /** {@linkplain Tensor#close Closes} the tensors. */
  @Override
  public void close() {
    slots.close();
  }

  void describe(flashattn_backward_args args, Operands operands) {
    args.dq(slots.output(Slot.DQ, operands))
        .dk(slots.output(Slot.DK, operands))
        .dv(slots.output(Slot.DV, operands))
        .d_sinks(slots.output(Slot.D_SINKS, operands))
        .d_bias(slots.output(Slot.D_BIAS, operands));
  }
}
