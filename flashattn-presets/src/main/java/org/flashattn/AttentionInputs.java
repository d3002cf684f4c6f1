package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.Slots.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_tensor;

/**
 * The tensors that attention reads. Immutable: each method returns a new object.
 *
 * <p>Offsets, lengths and pages are {@link DataType#INT32} tensors on the same device as the
 * others, and kernels read them each time they run. A kernel that finds a bad one treats the
 * sequence as empty, and reports {@linkplain BadDataException bad data}. Messages call them {@code
 * cu_q}, {@code cu_k}, {@code q_len}, {@code k_len} and {@code page_table}.
 */
public final class AttentionInputs {
  private final Slots slots;
  // Counts only if there is no v.
  private final int valuesFromKeys;
  private final Summaries summaries;
  // How many keys before the first query's a cache still has.
  private final int keptBehind;
  // A cache's own hint, as Attention.sharedPrefix gives it.
  private final boolean sharesPages;

  private AttentionInputs(Slots slots, int valuesFromKeys) {
    this(
        slots, valuesFromKeys, /* summaries= */ null, PagePool.NO_WINDOW, /* sharesPages= */ false);
  }

  private AttentionInputs(
      Slots slots, int valuesFromKeys, Summaries summaries, int keptBehind, boolean sharesPages) {
    this.sharesPages = sharesPages;
    this.keptBehind = keptBehind;
    this.slots = slots;
    this.valuesFromKeys = valuesFromKeys;
    this.summaries = summaries;
  }

  /**
   * {@return queries, keys and values, with any strides}
   *
   * <p>D and Dv are 1 to 576. Hq is a multiple of Hk, and query head h reads key head h / (Hq /
   * Hk).
   *
   * <p>In 8-bit attention q and k are both INT8, or each E4M3 or E5M2, and v is any of the three.
   * The output is FP16 or BF16, and there is no backward.
   *
   * @param q [B, Sq, Hq, D], or [tokens, Hq, D] with {@link #queryOffsets}; FP16, BF16, FP32 or
   *     8-bit
   * @param k [B, Sk, Hk, D]; [tokens, Hk, D] with {@link #keyOffsets}; or [pages, page size, Hk, D]
   *     with {@link #pageTable}. Of q's type or an 8-bit one. Under an FP32 q it may also be FP16
   *     or BF16, which keeps fp32's accuracy and has no backward
   * @param v as k, with Dv last
   */
  public static AttentionInputs of(Tensor q, Tensor k, Tensor v) {
    return new AttentionInputs(Slots.EMPTY.with(Slot.Q, q).with(Slot.K, k).with(Slot.V, v), 0);
  }

  /**
   * {@return queries, and keys whose first channels are also their values} This is the absorbed
   * form of multi-head latent attention (MLA). It has no backward.
   *
   * @param q as for {@link #of}, but not 8-bit
   * @param k as for {@link #of}, or {@link DataType#MLA656}
   * @param valueSize Dv, from 1 to D; 512 for MLA656. Messages call it {@code v_from_k}
   */
  public static AttentionInputs latent(Tensor q, Tensor k, int valueSize) {
    return new AttentionInputs(Slots.EMPTY.with(Slot.Q, q).with(Slot.K, k), valueSize);
  }

  /**
   * {@return these {@link #latent} inputs with queries in two parts} q then has only the first Dv
   * channels. The default scale follows the channels of both.
   *
   * @param qRotary the other D - Dv, with q's type and other axes, and any strides
   */
  public AttentionInputs rotaryQueries(Tensor qRotary) {
    return with(Slot.Q_ROTARY, qRotary);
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
   * {@return these inputs with padded queries} The padding may hold anything, NaN included, as may
   * that of the result and its gradient in backward. Its rows see nothing, not even a sink: the
   * output and the gradient are 0 there, and the log-sum-exp is negative infinity.
   *
   * @param qLen [B]: how many of each sequence's queries count. Not with {@link #queryOffsets}
   */
  public AttentionInputs queryLengths(Tensor qLen) {
    return with(Slot.Q_LEN, qLen);
  }

  /**
   * {@return these inputs with padded or paged keys and values} The padding may hold anything, NaN
   * included. Lengths can change the default {@linkplain Attention#diagonal diagonal}.
   *
   * @param kLen [B]: how many of each sequence's keys count
   */
  public AttentionInputs keyLengths(Tensor kLen) {
    return with(Slot.K_LEN, kLen);
  }

  /**
   * {@return these inputs with keys and values in pages of any size} They also need {@link
   * #keyLengths}.
   *
   * @param pageTable [B, M]: each sequence's pages in order. Only the entries for keys that some
   *     query sees have to be valid
   */
  public AttentionInputs pageTable(Tensor pageTable) {
    return with(Slot.PAGE_TABLE, pageTable);
  }

  /**
   * {@return these inputs with a scale for an 8-bit q other than 1}
   *
   * <p>With an 8-bit q there are no zero points, and the scales of all three tensors belong to
   * sequences, even if the tensors are ragged or paged. They are [B, blocks, H, 1] for q and k, and
   * [B, 1, H, Dv] for v, with 1 on any axis. More than one block takes {@link
   * Attention#scaleBlock}.
   *
   * @param quantization what the stored queries stand for, as a {@link Quantizer} gives it
   */
  public AttentionInputs queryQuantization(Quantization quantization) {
    if (requireNonNull(quantization, "quantization is null").zero().isPresent()) {
      throw new IllegalArgumentException(
          "q's quantization has a zero point; expected only q_scale");
    }
    quantization.requireSuits("q_scale", slots.get(Slot.Q).type());
    return with(Slot.Q_SCALE, quantization.scale());
  }

  /**
   * {@return these inputs with a scale for a quantised k other than 1}
   *
   * @param quantization what the stored keys stand for
   */
  public AttentionInputs keyQuantization(Quantization quantization) {
    return with(slots.with(Slot.K_SCALE, Slot.K_ZERO, quantization));
  }

  /**
   * {@return these inputs with a scale for a quantised v other than 1}
   *
   * @param quantization what the stored values stand for
   */
  public AttentionInputs valueQuantization(Quantization quantization) {
    return with(slots.with(Slot.V_SCALE, Slot.V_ZERO, quantization));
  }

  /**
   * {@return these inputs with ALiBi, a penalty on distance}
   *
   * @param slopes {@link DataType#FP32} [Hq]: slopes[h] * |p - j| is subtracted from the score of
   *     the query at position p for key j
   */
  public AttentionInputs alibi(Tensor slopes) {
    return with(Slot.ALIBI, slopes);
  }

  /**
   * {@return these inputs with an attention sink for each head}
   *
   * @param sinks {@link DataType#FP32} [Hq]: the score of one more key that all queries see, and
   *     whose value is 0. Positive infinity takes all the weight
   */
  public AttentionInputs sinks(Tensor sinks) {
    return with(Slot.SINKS, sinks);
  }

  /**
   * {@return these inputs with a number added to each score, after the softcap} Backward gives its
   * gradient {@linkplain Attention#biasGradient on request}.
   *
   * @param bias [B, Hq, Sq, Sk], of the output's type or {@link DataType#FP32}; an axis of 1 is
   *     broadcast. Queries and keys count from their sequence's first. Where lengths are on the
   *     device, Sq or Sk is any number that no sequence exceeds. Negative infinity hides a key
   */
  public AttentionInputs bias(Tensor bias) {
    return with(Slot.BIAS, bias);
  }

  /**
   * {@return these inputs with any pattern of hidden keys}
   *
   * @param mask {@link DataType#BOOL}, shaped as a {@link #bias}: true where a query may see a key
   */
  public AttentionInputs mask(Tensor mask) {
    return with(Slot.MASK, mask);
  }

  /**
   * {@return these inputs with a mask in linear memory: a few ranges of keys for each query} A
   * query sees their union. {@link Ranges} makes the common ones.
   *
   * @param ranges {@link DataType#INT32} [B, Hq, Sq, R, 2], with R from 1 to 4: each range's first
   *     key, and the key after its last. The first three axes are those of a {@link #bias}. Ranges
   *     may overlap, be empty or pass the last key. A query with a negative number sees nothing,
   *     which is reported as {@linkplain BadDataException bad data}
   */
  public AttentionInputs ranges(Tensor ranges) {
    return with(Slot.RANGES, ranges);
  }

  /**
   * {@return these inputs with what has been found in their mask, bias and ranges} Forward and
   * backward then skip their own pass over these, which they still need to have.
   *
   * @param prepared from {@link Attention#prepareMask(DeviceStream, AttentionInputs)}, on the same
   *     back end, and since the last change to the mask, the bias, the ranges, the offsets or the
   *     lengths. Messages call it {@code prepared_mask}
   */
  public AttentionInputs preparedMask(Tensor prepared) {
    return with(Slot.PREPARED_MASK, prepared);
  }

  /**
   * {@return these inputs with a tree of drafts as each sequence's queries} A sequence's last Sq
   * keys are then its queries' own tokens. A query sees the keys before these, its ancestors and
   * itself. As a query and as a key it stands at Sk - Sq plus its number of ancestors, which
   * windows, chunks and ALiBi follow. This needs {@link Attention#causal} and no diagonal, and has
   * no backward.
   *
   * @param parents {@link DataType#INT32} [B, Sq] or [tokens]: for each query an earlier one of its
   *     sequence, counted from that sequence's first, or -1. Any other entry is {@linkplain
   *     BadDataException bad data}, and so is a sequence with some keys but fewer than queries
   */
  public AttentionInputs parents(Tensor parents) {
    return with(Slot.PARENTS, parents);
  }

  /**
   * {@return these inputs with the blocks of keys that each block of queries keeps} They need
   * {@link Attention#blocks(int, int)}. Keys that are not kept must still be finite.
   *
   * @param blockMask {@link DataType#BOOL} [B, H, blocks of queries, blocks of keys]. B may be 1,
   *     and H is 1, Hk or Hq. Where lengths are on the device, the blocks cover the longest
   *     sequence
   */
  public AttentionInputs blockMask(Tensor blockMask) {
    return with(Slot.BLOCK_MASK, blockMask);
  }

  /**
   * {@return these inputs with lists in place of a {@link #blockMask}, so that memory is linear in
   * the length} A list that is out of order is {@linkplain BadDataException bad data}, and leaves
   * its sequence's results unspecified.
   *
   * @param blockLists {@link DataType#INT32} [B, H, blocks of queries, n]: the numbers of the kept
   *     blocks in ascending order, and then -1. With a ragged q they may be {@linkplain
   *     BlockSelection#newLists packed} instead. A {@link BlockSelection} writes such lists
   */
  public AttentionInputs blockLists(Tensor blockLists) {
    return with(Slot.BLOCK_LISTS, blockLists);
  }

  /**
   * {@return these inputs with a list, for each query, of the only keys that it sees} Keys that are
   * not listed are not read. Options that depend on a key's position, such as causal masking, are
   * refused. A query with an entry beyond the keys sees nothing, which is reported as {@linkplain
   * BadDataException bad data}.
   *
   * @param indices {@link DataType#INT32} [B, Sq, n] or [tokens, n]: distinct keys of the query's
   *     own sequence, in any order. With a {@link #pageTable} they are page * page size + offset,
   *     as {@link KvCache#slots} gives them, and otherwise they count from the sequence's first
   *     key. Negative entries are skipped
   */
  public AttentionInputs indices(Tensor indices) {
    return with(Slot.INDICES, indices);
  }

  /**
   * {@return these inputs with a part of {@linkplain Attention#dropout dropout's} offset that is
   * read at each run} A prepared call, or a graph, then draws a new mask whenever that has changed.
   * Backward has to find the number that forward did.
   *
   * @param offset {@link DataType#INT32} [1]: added to the option's offset, as an unsigned number.
   *     Messages call it {@code device_offset}
   */
  public AttentionInputs dropoutOffset(Tensor offset) {
    return with(Slot.DEVICE_OFFSET, offset);
  }

  /**
   * {@return these inputs with the summaries that a {@link BlockSelection} chooses by} Attention
   * does not read them. The inputs of a {@linkplain KvCacheBuilder#summaries cache with summaries}
   * have them already.
   *
   * @param summaries those of k, as {@link BlockSelection#newSummaries} lays them out
   */
  public AttentionInputs summaries(Tensor summaries) {
    return with(Summaries.given(summaries));
  }

  AttentionInputs with(Summaries kept) {
    return new AttentionInputs(slots, valuesFromKeys, kept, keptBehind, sharesPages);
  }

  /** Null if there are none. */
  Tensor summaries() {
    return summaries == null ? null : summaries.tensor();
  }

  /** Returns the summaries, or throws if there are none or they are known to be of other blocks. */
  Tensor requireSummaries(int blockSize) {
    if (summaries == null) {
      throw new IllegalArgumentException(
          "inputs has no summaries; expected them from AttentionInputs.summaries or KvCacheBuilder.summaries");
    }
    return summaries.requireBlocksOf(blockSize);
  }

  AttentionInputs keptBehind(int keys) {
    return new AttentionInputs(slots, valuesFromKeys, summaries, keys, sharesPages);
  }

  AttentionInputs sharingPages(boolean shares) {
    return new AttentionInputs(slots, valuesFromKeys, summaries, keptBehind, shares);
  }

  /** Kernels would report the pages that are gone, but only once a sequence is long enough. */
  void requireKeysFor(Attention attention) {
    if (keptBehind != PagePool.NO_WINDOW
        && !slots.has(Slot.INDICES)
        && !attention.staysWithin(keptBehind)) {
      throw new IllegalArgumentException(
          "attention is (%s), over a layer with a window; expected a windowLeft of at most %s or a chunk of at most %s, and no diagonal"
              .formatted(attention, keptBehind, keptBehind + 1));
    }
  }

  Slots slots() {
    return slots;
  }

  Tensor queries() {
    return slots.get(Slot.Q);
  }

  /** Dv, in channels. */
  long valueSize() {
    Tensor v = slots.get(Slot.V);
    return v == null ? valuesFromKeys : v.size(-1) * v.type().channels();
  }

  AttentionGradients allocateGradients(Allocations allocations, boolean ofBias) {
    AttentionGradients gradients =
        AttentionGradients.of(
            allocations.like(slots.get(Slot.Q)),
            allocations.like(slots.get(Slot.K)),
            allocations.like(slots.get(Slot.V)));
    if (ofBias) {
      gradients =
          gradients.withBias(allocations.tensor(DataType.FP32, slots.get(Slot.BIAS).shape()));
    }
    return slots.has(Slot.SINKS)
        ? gradients.withSinks(allocations.like(slots.get(Slot.SINKS)))
        : gradients;
  }

  void describe(flashattn_attention_args args, Operands operands) {
    if (!slots.has(Slot.V)) {
      args.v_from_k(valuesFromKeys).options(args.options() | FlashAttn.FLASHATTN_V_FROM_K);
    }
    if (sharesPages) {
      args.options(args.options() | FlashAttn.FLASHATTN_SHARED_PREFIX);
    }
    slots.forEachInput(operands, (slot, tensor) -> set(args, slot, tensor));
  }

  private static void set(flashattn_attention_args args, Slot slot, flashattn_tensor tensor) {
    switch (slot) {
      case Q -> args.q(tensor);
      case Q_ROTARY -> args.q_rotary(tensor);
      case K -> args.k(tensor);
      case V -> args.v(tensor);
      case CU_Q -> args.cu_q(tensor);
      case CU_K -> args.cu_k(tensor);
      case Q_LEN -> args.q_len(tensor);
      case K_LEN -> args.k_len(tensor);
      case PAGE_TABLE -> args.page_table(tensor);
      case Q_SCALE -> args.q_scale(tensor);
      case K_SCALE -> args.k_scale(tensor);
      case K_ZERO -> args.k_zero(tensor);
      case V_SCALE -> args.v_scale(tensor);
      case V_ZERO -> args.v_zero(tensor);
      case ALIBI -> args.alibi(tensor);
      case SINKS -> args.sinks(tensor);
      case BIAS -> args.bias(tensor);
      case MASK -> args.mask(tensor);
      case RANGES -> args.ranges(tensor);
      case BLOCK_MASK -> args.block_mask(tensor);
      case BLOCK_LISTS -> args.block_lists(tensor);
      case INDICES -> args.indices(tensor);
      case PARENTS -> args.parents(tensor);
      case DEVICE_OFFSET -> args.device_offset(tensor);
      case PREPARED_MASK -> args.prepared_mask(tensor);
      default -> throw new AssertionError(slot);
    }
  }

  private AttentionInputs with(Slot slot, Tensor tensor) {
    return with(slots.with(slot, tensor));
  }

  private AttentionInputs with(Slots more) {
    return new AttentionInputs(more, valuesFromKeys, summaries, keptBehind, sharesPages);
  }
}
