package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import java.util.Locale;
import java.util.Objects;
import java.util.function.BiConsumer;
import org.flashattn.peer.flashattn_tensor;

/** The tensors that a caller has given for a call, by their names in the C ABI. Immutable. */
final class Slots {
  enum Slot {
    Q,
    Q_ROTARY,
    K,
    V,
    K_NEW,
    V_NEW,
    CU_Q,
    CU_K,
    Q_LEN,
    K_LEN,
    NEW_K_LEN,
    PAGE_TABLE,
    POSITIONS,
    PARENTS,
    Q_SCALE,
    K_SCALE,
    K_ZERO,
    V_SCALE,
    V_ZERO,
    ALIBI,
    SINKS,
    BIAS,
    MASK,
    RANGES,
    BLOCK_MASK,
    BLOCK_LISTS,
    INDICES,
    DEVICE_OFFSET,
    PREPARED_MASK,
    OUT,
    LSE,
    ROW_MAX,
    ROW_SUM,
    PROBS,
    INPUT,
    OFFSETS,
    LENGTHS,
    CODES,
    SCALE,
    MEAN,
    DQ,
    DK,
    DV,
    D_SINKS,
    D_BIAS;

    private final String label = name().toLowerCase(Locale.ROOT);

    @SuppressWarnings("EnumOrdinal") // It is never stored.
    private final long bit = 1L << Objects.checkIndex(ordinal(), Long.SIZE);
  }

  private static final Slot[] BY_BIT = Slot.values();

  static final Slots EMPTY = new Slots(0, new Tensor[0]);

  // A bit for each slot that has an entry, and the entries in the order of their bits. Each call
  // makes several of these objects, and an EnumMap would have room for every slot.
  private final long filled;
  private final Tensor[] tensors;

  private Slots(long filled, Tensor[] tensors) {
    this.filled = filled;
    this.tensors = tensors;
  }

  Slots with(Slot slot, Tensor tensor) {
    if (tensor == null) {
      throw new NullPointerException(slot.label + " is null");
    }
    return put(slot, tensor);
  }

  private Slots put(Slot slot, Tensor tensor) {
    int index = indexOf(slot);
    int after = Long.bitCount(filled & -slot.bit & ~slot.bit);
    Tensor[] more = Arrays.copyOf(tensors, index + 1 + after);
    more[index] = tensor;
    System.arraycopy(tensors, tensors.length - after, more, index + 1, after);
    return new Slots(filled | slot.bit, more);
  }

  private int indexOf(Slot slot) {
    return Long.bitCount(filled & (slot.bit - 1));
  }

  /** Replaces both slots, so that no earlier zero point outlasts its scale. */
  Slots with(Slot scale, Slot zero, Quantization quantization) {
    requireNonNull(quantization, "quantization is null");
    Tensor stored = get(scale == Slot.K_SCALE ? Slot.K : Slot.V);
    if (stored != null) {
      quantization.requireSuits(scale.label, stored.type());
    }
    return put(scale, quantization.scale()).put(zero, quantization.zero().orElse(null));
  }

  Tensor get(Slot slot) {
    return (filled & slot.bit) == 0 ? null : tensors[indexOf(slot)];
  }

  boolean has(Slot slot) {
    return get(slot) != null;
  }

  /** Returns an optional tensor, or throws and says how its holder could have been given one. */
  Tensor require(Slot slot, String holder, String remedy) {
    if (!has(slot)) {
      throw new IllegalStateException("%s has no %s; use %s".formatted(holder, slot.label, remedy));
    }
    return get(slot);
  }

  /** Closes every tensor, even if one of them throws. */
  void close() {
    Cleanup cleanup = new Cleanup();
    for (Tensor tensor : tensors) {
      cleanup.attempt(tensor::close);
    }
    cleanup.finish();
  }

  /** Describes a tensor that the call reads; null for an absent one. */
  flashattn_tensor input(Slot slot, Operands operands) {
    return operands.input(slot.label, get(slot));
  }

  /**
   * Describes each tensor as one that the call reads. Absent ones then cost no call of a setter.
   */
  void forEachInput(Operands operands, BiConsumer<Slot, flashattn_tensor> setter) {
    for (long left = filled; left != 0; left &= left - 1) {
      Slot slot = BY_BIT[Long.numberOfTrailingZeros(left)];
      setter.accept(slot, input(slot, operands));
    }
  }

  /** Describes a tensor that the call writes; null for an absent one. */
  flashattn_tensor output(Slot slot, Operands operands) {
    return operands.output(slot.label, get(slot));
  }
}
