package org.flashattn;

import org.flashattn.Slots.Slot;
import org.flashattn.peer.flashattn_quantize_args;

/**
 * The tensors that a {@link Quantizer} writes. Each input is close to code * scale + mean.
 * Immutable.
 */
public final class QuantizerResult implements AutoCloseable {
  private final Slots slots;

  private QuantizerResult(Slots slots) {
    this.slots = slots;
  }

  /**
   * {@return a result without a mean}
   *
   * @param codes of the quantiser's type and the input's shape
   * @param scale {@link DataType#FP32}, of the shape that the quantiser's factory method gives
   */
  public static QuantizerResult of(Tensor codes, Tensor scale) {
    return new QuantizerResult(Slots.EMPTY.with(Slot.CODES, codes).with(Slot.SCALE, scale));
  }

  /**
   * {@return this result with the room that a {@linkplain Quantizer#centered centred} quantiser
   * needs}
   *
   * @param mean {@link DataType#FP32} [B, 1, H, D]
   */
  public QuantizerResult withMean(Tensor mean) {
    return new QuantizerResult(slots.with(Slot.MEAN, mean));
  }

  /** {@return the 8-bit numbers, for {@link AttentionInputs#of}} */
  public Tensor codes() {
    return slots.get(Slot.CODES);
  }

  /** {@return the scales, for {@link AttentionInputs#queryQuantization} and its like} */
  public Quantization quantization() {
    return new Quantization(slots.get(Slot.SCALE), /* zero= */ null, codes().type());
  }

  /**
   * {@return each channel's mean over its sequence; 0 for an empty one}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor mean() {
    return slots.require(Slot.MEAN, "this result", "Quantizer.centered or withMean");
  }

  /** {@linkplain Tensor#close Closes} the tensors. */
  @Override
  public void close() {
    slots.close();
  }

  boolean hasMean() {
    return slots.has(Slot.MEAN);
  }

  void describe(flashattn_quantize_args args, Operands operands) {
    args.codes(slots.output(Slot.CODES, operands))
        .scale(slots.output(Slot.SCALE, operands))
        .mean(slots.output(Slot.MEAN, operands));
  }
}
