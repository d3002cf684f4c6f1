package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.EnumMap;
import java.util.Locale;
import java.util.Map;
import java.util.function.BiConsumer;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_tensor;

/**
 * The tensors that attention reads. Immutable: each method returns a new object.
 *
 * <p>Offsets and lengths are {@link DataType#INT32} tensors on the same device as the others, and
 * kernels read them each time they run. A kernel that finds a bad one treats the sequence as empty,
 * and {@link DeviceStream#synchronize} then throws. Messages call them {@code cu_q}, {@code cu_k}
 * and {@code k_len}.
 */
public final class AttentionInputs {
  /** Named as in the C ABI. */
  enum Slot {
    Q,
    K,
    V,
    CU_Q,
    CU_K,
    K_LEN;

    String label() {
      return name().toLowerCase(Locale.ROOT);
    }

    BiConsumer<flashattn_attention_args, flashattn_tensor> setter() {
      return switch (this) {
        case Q -> flashattn_attention_args::q;
        case K -> flashattn_attention_args::k;
        case V -> flashattn_attention_args::v;
        case CU_Q -> flashattn_attention_args::cu_q;
        case CU_K -> flashattn_attention_args::cu_k;
        case K_LEN -> flashattn_attention_args::k_len;
      };
    }
  }

  private final Map<Slot, Tensor> tensors;

  private AttentionInputs(Map<Slot, Tensor> tensors) {
    this.tensors = tensors;
  }

  /**
   * {@return queries, keys and values of one floating-point type, with any strides}
   *
   * <p>D and Dv are 1 to 576. Hq is a multiple of Hk, and query head h reads key head h / (Hq /
   * Hk).
   *
   * @param q [B, Sq, Hq, D], or [tokens, Hq, D] with {@link #queryOffsets}
   * @param k [B, Sk, Hk, D], or [tokens, Hk, D] with {@link #keyOffsets}
   * @param v as k, with Dv last
   */
  public static AttentionInputs of(Tensor q, Tensor k, Tensor v) {
    return new AttentionInputs(new EnumMap<>(Slot.class))
        .with(Slot.Q, q)
        .with(Slot.K, k)
        .with(Slot.V, v);
  }

  /**
   * {@return these inputs with ragged queries}
   *
   * @param cuQ [B + 1]: sequence b has the tokens from cuQ[b] to before cuQ[b + 1], possibly none
   */
  public AttentionInputs queryOffsets(Tensor cuQ) {
    return with(Slot.CU_Q, cuQ);
  }

  /**
   * {@return these inputs with ragged keys and values}
   *
   * @param cuK [B + 1]: sequence b has the tokens from cuK[b] to before cuK[b + 1], possibly none
   */
  public AttentionInputs keyOffsets(Tensor cuK) {
    return with(Slot.CU_K, cuK);
  }

  /**
   * {@return these inputs with padded keys and values} The padding may hold anything, NaN included.
   *
   * @param kLen [B]: how many of each sequence's Sk keys count
   */
  public AttentionInputs keyLengths(Tensor kLen) {
    return with(Slot.K_LEN, kLen);
  }

  Tensor get(Slot slot) {
    return tensors.get(slot);
  }

  void describe(flashattn_attention_args args, Operands operands) {
    tensors.forEach(
        (slot, tensor) -> slot.setter().accept(args, operands.input(slot.label(), tensor)));
  }

  private AttentionInputs with(Slot slot, Tensor tensor) {
    Map<Slot, Tensor> more = new EnumMap<>(tensors);
    more.put(slot, requireNonNull(tensor, () -> slot.label() + " is null"));
    return new AttentionInputs(more);
  }
}
