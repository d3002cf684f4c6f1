package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.EnumMap;
import java.util.Locale;
import java.util.Map;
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
    BLOCK_MASK,
    BLOCK_LISTS,
    INDICES,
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
    D_SINKS;

    private final String label = name().toLowerCase(Locale.ROOT);
  }

  static final Slots EMPTY = new Slots(new EnumMap<>(Slot.class));

  private final Map<Slot, Tensor> tensors;

  private Slots(Map<Slot, Tensor> tensors) {
    this.tensors = tensors;
  }

  Slots with(Slot slot, Tensor tensor) {
    Map<Slot, Tensor> more = new EnumMap<>(tensors);
    more.put(slot, requireNonNull(tensor, () -> slot.label + " is null"));
    return new Slots(more);
  }

  /** Replaces both slots, so that no earlier zero point outlasts its scale. */
  Slots with(Slot scale, Slot zero, Quantization quantization) {
    requireNonNull(quantization, "quantization is null");
    Tensor stored = get(scale == Slot.K_SCALE ? Slot.K : Slot.V);
    if (stored != null) {
      quantization.requireSuits(scale.label, stored.type());
    }
    Map<Slot, Tensor> more = new EnumMap<>(tensors);
    more.put(scale, quantization.scale());
    more.put(zero, quantization.zero().orElse(null));
    return new Slots(more);
  }

  Tensor get(Slot slot) {
    return tensors.get(slot);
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
    RuntimeException failure = null;
    for (Tensor tensor : tensors.values()) {
      try {
        tensor.close();
      } catch (RuntimeException e) {
        failure = failure == null ? e : failure;
      }
    }
    if (failure != null) {
      throw failure;
    }
  }

  /** Describes a tensor that the call reads; null for an absent one. */
  flashattn_tensor input(Slot slot, Operands operands) {
    return operands.input(slot.label, get(slot));
  }

  /** Describes a tensor that the call writes; null for an absent one. */
  flashattn_tensor output(Slot slot, Operands operands) {
    return operands.output(slot.label, get(slot));
  }
}
