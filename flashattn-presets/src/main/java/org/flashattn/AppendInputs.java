package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.regex.Pattern;
import org.flashattn.Slots.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_append_args;
import org.flashattn.peer.flashattn_error;
import org.flashattn.peer.flashattn_tensor;

/**
 * The tensors that an {@link Append} reads and writes. Immutable: each method returns a new object.
 *
 * <p>Offsets, lengths, pages and positions are {@link DataType#INT32} tensors on the same device as
 * the others, and kernels read them each time they run. What is written must not overlap the other
 * tensors. Messages use the C names, such as {@code k_new}, {@code cu_q} and {@code k_len}.
 */
public final class AppendInputs {
  /** Tells a cache, under its stream's lock, that an append has been queued on that stream. */
  record Receipt(DeviceStream stream, Runnable sign) {}

  private static final Pattern ONLY_BAD_LENGTHS =
      Pattern.compile("k_len is out of range[^;]*; expected [^;]*");

  private final Slots slots;
  private final boolean dynamicScales;
  // Null if none are kept.
  private final Summaries summaries;
  // The lengths after the append, where it does not write them itself.
  private final Tensor knownLengths;
  // Null outside a KvCache.
  private final Receipt receipt;

  private AppendInputs(
      Slots slots,
      boolean dynamicScales,
      Summaries summaries,
      Tensor knownLengths,
      Receipt receipt) {
    this.receipt = receipt;
    this.summaries = summaries;
    this.knownLengths = knownLengths;
    this.slots = slots;
    this.dynamicScales = dynamicScales;
  }

  /**
   * {@return new tokens and the cache that takes them, with any strides}
   *
   * @param newKeys [B, S, Hk, D], or [tokens, Hk, D] with {@link #queryOffsets}; FP16, BF16 or FP32
   * @param newValues as newKeys, with Dv last
   * @param k [B, capacity, Hk, D], or [pages, page size, Hk, D] with {@link #pageTable}; of any
   *     type but INT32, BOOL and MLA656
   * @param v as k, with Dv last
   * @param keyLengths [B]: how many tokens each sequence has before the append. It is left as it
   *     is, since a model's layers share it
   */
  public static AppendInputs of(
      Tensor newKeys, Tensor newValues, Tensor k, Tensor v, Tensor keyLengths) {
    AppendInputs keys = latent(newKeys, k, keyLengths);
    return keys.with(keys.slots.with(Slot.V_NEW, newValues).with(Slot.V, v));
  }

  /**
   * {@return new tokens and a {@linkplain AttentionInputs#latent latent} cache, which has no
   * values}
   *
   * @param newKeys as for {@link #of}
   * @param k as for {@link #of}, or {@link DataType#MLA656}, whose scales the append computes from
   *     new keys of 576 channels
   * @param keyLengths as for {@link #of}
   */
  public static AppendInputs latent(Tensor newKeys, Tensor k, Tensor keyLengths) {
    return new AppendInputs(
        Slots.EMPTY.with(Slot.K_NEW, newKeys).with(Slot.K, k).with(Slot.K_LEN, keyLengths),
        /* dynamicScales= */ false,
        /* summaries= */ null,
        /* knownLengths= */ null,
        /* receipt= */ null);
  }

  /**
   * {@return these inputs with queries, which an {@link Append#rotary} rotates in place} An append
   * without rotary embedding leaves them unchanged.
   *
   * @param q as the new keys, with Hq heads
   */
  public AppendInputs queries(Tensor q) {
    return with(slots.with(Slot.Q, q));
  }

  /**
   * {@return these inputs with only the last part of the {@link #queries}, in their place}
   *
   * @param qRotary the channels from {@link Rotary#start} on, as {@link
   *     AttentionInputs#rotaryQueries} takes them
   */
  public AppendInputs rotaryQueries(Tensor qRotary) {
    return with(slots.with(Slot.Q_ROTARY, qRotary));
  }

  /**
   * {@return these inputs with ragged new tokens}
   *
   * @param cuQ [B + 1]: sequence b has the tokens from cuQ[b] to before cuQ[b + 1], possibly none
   */
  public AppendInputs queryOffsets(Tensor cuQ) {
    return with(slots.with(Slot.CU_Q, cuQ));
  }

  /**
   * {@return these inputs with a paged cache}
   *
   * @param pageTable [B, M]: each sequence's pages in order, those for the new tokens included
   */
  public AppendInputs pageTable(Tensor pageTable) {
    return with(slots.with(Slot.PAGE_TABLE, pageTable));
  }

  /**
   * {@return these inputs with other positions for {@link Rotary} than the places in the cache}
   *
   * @param positions [B, S] or [tokens]: each new token's row of cos and sin
   */
  public AppendInputs positions(Tensor positions) {
    return with(slots.with(Slot.POSITIONS, positions));
  }

  /**
   * {@return these inputs with a tree of drafts as each sequence's new tokens} They are stored in
   * their order, but a token's position for {@link Rotary} is the length before the append plus its
   * number of ancestors. Not with {@link #positions}.
   *
   * @param parents [B, S] or [tokens], as for {@link AttentionInputs#parents}
   */
  public AppendInputs parents(Tensor parents) {
    return with(slots.with(Slot.PARENTS, parents));
  }

  /**
   * {@return these inputs with a scale for a quantised k} An integer type needs one; fp8 has 1 by
   * default.
   *
   * @param quantization the one that attention over this cache is given
   */
  public AppendInputs keyQuantization(Quantization quantization) {
    return with(slots.with(Slot.K_SCALE, Slot.K_ZERO, quantization));
  }

  /**
   * {@return these inputs with a scale for a quantised v, as for k}
   *
   * @param quantization the one that attention over this cache is given
   */
  public AppendInputs valueQuantization(Quantization quantization) {
    return with(slots.with(Slot.V_SCALE, Slot.V_ZERO, quantization));
  }

  /**
   * {@return these inputs with an output for the lengths after the append}
   *
   * @param newKLen [B], ready for {@link AttentionInputs#keyLengths}
   */
  public AppendInputs newKeyLengths(Tensor newKLen) {
    return with(slots.with(Slot.NEW_K_LEN, newKLen));
  }

  /**
   * {@return these inputs with summaries, to which the append adds those of the blocks that it
   * completes} They also need {@link #newKeyLengths}. The inputs of a {@linkplain
   * KvCacheBuilder#summaries cache with summaries} imply this.
   *
   * @param selection gives the block size and any weights
   * @param summaries those of k, as {@link BlockSelection#newSummaries} lays them out. They must
   *     overlap none of the other tensors, which is checked only for those that describe k
   */
  public AppendInputs summaries(BlockSelection selection, Tensor summaries) {
    requireNonNull(selection, "selection is null");
    return with(
        selection.summariesIn(requireNonNull(summaries, "summaries is null")), knownLengths);
  }

  AppendInputs with(Summaries kept, Tensor lengthsAfter) {
    return new AppendInputs(slots, dynamicScales, kept, lengthsAfter, receipt);
  }

  AppendInputs with(Receipt wanted) {
    return new AppendInputs(slots, dynamicScales, summaries, knownLengths, wanted);
  }

  /** What queues an append of these inputs on a stream. */
  Call.Launcher<flashattn_append_args> launcher(DeviceStream stream) {
    if (receipt == null || !receipt.stream().equals(stream)) {
      return FlashAttn::flashattn_append;
    }
    return (peer, args, workspace, bytes, error) -> {
      int status = FlashAttn.flashattn_append(peer, args, workspace, bytes, error);
      if (status == FlashAttn.FLASHATTN_OK || onlySkippedLeavers(status, error)) {
        receipt.sign().run();
      }
      return status;
    };
  }

  /**
   * The CPU reports a sequence that has left a cache's step at once, after it has appended the
   * others' tokens. Nothing else gives a step a bad k_len, and each further fault adds a sentence.
   */
  private static boolean onlySkippedLeavers(int status, flashattn_error error) {
    return status == FlashAttn.FLASHATTN_INVALID_DATA
        && ONLY_BAD_LENGTHS.matcher(Native.string(error.message())).matches();
  }

  /** Returns an append of these inputs, followed by the update of any summaries. */
  Call<?> completed(Call<?> append, DeviceStream stream, Operands operands) {
    if (summaries == null) {
      return append;
    }
    Tensor after = knownLengths != null ? knownLengths : slots.get(Slot.NEW_K_LEN);
    if (after == null) {
      throw new IllegalArgumentException(
          "inputs has summaries but no new_k_len; expected newKeyLengths too");
    }
    return append.then(
        summaries.update(stream, operands, slots.with(Slot.K_LEN, after), slots.get(Slot.K_LEN)));
  }

  /** Marks the scales as ones that only the append can fill. */
  AppendInputs dynamicScales() {
    return new AppendInputs(slots, /* dynamicScales= */ true, summaries, knownLengths, receipt);
  }

  void describe(flashattn_append_args args, Operands operands, boolean askedForDynamicScales) {
    boolean dynamic = dynamicScales || askedForDynamicScales;
    args.options(args.options() | (dynamic ? FlashAttn.FLASHATTN_DYNAMIC_SCALES : 0))
        .k_new(slots.input(Slot.K_NEW, operands))
        .v_new(slots.input(Slot.V_NEW, operands))
        .q(slots.output(Slot.Q, operands))
        .q_rotary(slots.output(Slot.Q_ROTARY, operands))
        .cu_q(slots.input(Slot.CU_Q, operands))
        .positions(slots.input(Slot.POSITIONS, operands))
        .parents(slots.input(Slot.PARENTS, operands))
        .k(slots.output(Slot.K, operands))
        .v(slots.output(Slot.V, operands))
        .k_len(slots.input(Slot.K_LEN, operands))
        .page_table(slots.input(Slot.PAGE_TABLE, operands))
        .k_scale(scale(Slot.K_SCALE, operands, dynamic))
        .k_zero(slots.input(Slot.K_ZERO, operands))
        .v_scale(scale(Slot.V_SCALE, operands, dynamic))
        .v_zero(slots.input(Slot.V_ZERO, operands))
        .new_k_len(slots.output(Slot.NEW_K_LEN, operands));
  }

  private flashattn_tensor scale(Slot slot, Operands operands, boolean written) {
    return written ? slots.output(slot, operands) : slots.input(slot, operands);
  }

  private AppendInputs with(Slots more) {
    return new AppendInputs(more, dynamicScales, summaries, knownLengths, receipt);
  }
}
