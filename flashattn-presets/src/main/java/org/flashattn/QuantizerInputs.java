package org.flashattn;

import org.flashattn.Slots.Slot;
import org.flashattn.peer.flashattn_quantize_args;

/**
 * The tensors that a {@link Quantizer} reads. Immutable: each method returns a new object.
 *
 * <p>Offsets and lengths are as those of {@link AttentionInputs}. Tokens that are part of no
 * sequence are not read, and their codes in the caller's tensor are left alone.
 */
public final class QuantizerInputs {
  private final Slots slots;

  private QuantizerInputs(Slots slots) {
    this.slots = slots;
  }

  /**
   * {@return queries, keys or values, with any strides}
   *
   * @param input [B, S, H, D], or [tokens, H, D] with {@link #offsets}; FP16, BF16 or FP32
   */
  public static QuantizerInputs of(Tensor input) {
    return new QuantizerInputs(Slots.EMPTY.with(Slot.INPUT, input));
  }

  /**
   * {@return these inputs as a ragged batch}
   *
   * @param offsets {@link DataType#INT32} [B + 1]: where each sequence starts, and the last ends
   */
  public QuantizerInputs offsets(Tensor offsets) {
    return new QuantizerInputs(slots.with(Slot.OFFSETS, offsets));
  }

  /**
   * {@return these inputs as a padded batch} The padding may hold anything, NaN included.
   *
   * @param lengths {@link DataType#INT32} [B]: how many of each sequence's tokens count
   */
  public QuantizerInputs lengths(Tensor lengths) {
    return new QuantizerInputs(slots.with(Slot.LENGTHS, lengths));
  }

  Tensor input() {
    return slots.get(Slot.INPUT);
  }

  /** Whether some tokens may be part of no sequence. */
  boolean mayHavePadding() {
    return slots.has(Slot.OFFSETS) || slots.has(Slot.LENGTHS);
  }

  /** B, the most tokens that a sequence can have, H and D. */
  long[] sizes() {
    Tensor input = input();
    Tensor offsets = slots.get(Slot.OFFSETS);
    if (input.rank() != (offsets == null ? 4 : 3)) {
      throw new IllegalArgumentException(
          "input is %s; expected [B, S, H, D], or [tokens, H, D] with offsets".formatted(input));
    }
    if (offsets == null) {
      return input.shape();
    }
    if (offsets.rank() != 1 || offsets.elements() == 0) {
      throw new IllegalArgumentException("offsets is %s; expected [B + 1]".formatted(offsets));
    }
    return new long[] {offsets.size(0) - 1, input.size(0), input.size(1), input.size(2)};
  }

  void describe(flashattn_quantize_args args, Operands operands) {
    args.input(slots.input(Slot.INPUT, operands))
        .offsets(slots.input(Slot.OFFSETS, operands))
        .lengths(slots.input(Slot.LENGTHS, operands));
  }
}
