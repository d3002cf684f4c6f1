package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;

import org.bytedeco.javacpp.Loader;
import org.flashattn.Slots.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_summarize_args;

/**
 * The summaries of some keys, and how they are made.
 *
 * @param blockSize 0 if only the caller knows it
 * @param weights null for means
 */
record Summaries(Tensor tensor, int blockSize, Tensor weights) {
  private static final int BLOCK_MULTIPLE = 64;

  static Summaries given(Tensor tensor) {
    return new Summaries(requireNonNull(tensor, "summaries is null"), 0, null);
  }

  static int requireBlockSize(int size) {
    if (size < 1 || size > FLASHATTN_MAX_COUNT || size % BLOCK_MULTIPLE != 0) {
      throw new IllegalArgumentException(
          "blockSize is %s; expected a positive multiple of %s, up to %s"
              .formatted(size, BLOCK_MULTIPLE, FLASHATTN_MAX_COUNT));
    }
    return size;
  }

  /** That of the summaries of keys that are [..., tokens, heads, channels]. */
  static long[] shape(long[] keys, int blockSize) {
    long[] shape = keys.clone();
    shape[shape.length - 3] = blocksFor(shape[shape.length - 3], blockSize);
    return shape;
  }

  static long blocksFor(long tokens, int blockSize) {
    return -Math.floorDiv(-tokens, blockSize);
  }

  /** In small pages every block size gives the same shape, so the core cannot tell them apart. */
  Tensor requireBlocksOf(int size) {
    if (blockSize != 0 && blockSize != size) {
      throw new IllegalArgumentException(
          "the selection's blockSize is %s; expected %s, as the cache's summaries have"
              .formatted(size, blockSize));
    }
    return tensor;
  }

  /** The call that summarises the keys' whole blocks, but for those within any old lengths. */
  Call<?> update(DeviceStream stream, Operands operands, Slots keys, Tensor oldLengths) {
    flashattn_summarize_args args =
        operands.struct(flashattn_summarize_args.class, flashattn_summarize_args::new);
    args.size(Loader.sizeof(flashattn_summarize_args.class))
        .block_k(blockSize)
        .k(keys.input(Slot.K, operands))
        .cu_k(keys.input(Slot.CU_K, operands))
        .k_len(keys.input(Slot.K_LEN, operands))
        .page_table(keys.input(Slot.PAGE_TABLE, operands))
        .k_scale(keys.input(Slot.K_SCALE, operands))
        .k_zero(keys.input(Slot.K_ZERO, operands))
        .old_k_len(operands.input("old_k_len", oldLengths))
        .weights(operands.input("weights", weights))
        .summaries(operands.output("summaries", tensor));
    return new Call<>(
        stream,
        operands,
        args,
        FlashAttn::flashattn_summarize_plan,
        FlashAttn::flashattn_summarize);
  }
}
