package org.flashattn;

import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_select_args;

/** Which blocks one query takes in one head, in the terms of the C ABI. */
record SelectionRule(int blockSize, int best, int first, int newest, int denseBelow) {
  SelectionRule withFirst(int blocks) {
    return new SelectionRule(blockSize, best, blocks, newest, denseBelow);
  }

  SelectionRule withNewest(int blocks) {
    return new SelectionRule(blockSize, best, first, blocks, denseBelow);
  }

  SelectionRule withDenseBelow(int keys) {
    return new SelectionRule(blockSize, best, first, newest, keys);
  }

  /** The most blocks that neighbouring queries can take between them, in so many heads. */
  long longestList(long queries, long heads, long keys) {
    long furtherOwn = Summaries.blocksFor(Math.max(queries - 1, 0), blockSize);
    long sparse = queries * heads * best + first + newest + furtherOwn;
    long dense = Summaries.blocksFor(denseBelow - 1L, blockSize);
    return Math.min(Math.max(sparse, dense), Summaries.blocksFor(keys, blockSize));
  }

  /** The call that writes the lists for an attention that has their block sizes. */
  Call<?> select(DeviceStream stream, Attention attention, AttentionInputs inputs, Tensor lists) {
    Operands operands = new Operands();
    flashattn_attention_args call = AttentionCall.describe(attention, inputs, operands);
    call.block_lists(operands.output("block_lists", lists));
    flashattn_select_args args =
        operands.struct(flashattn_select_args.class, flashattn_select_args::new);
    args.size(Loader.sizeof(flashattn_select_args.class))
        .best_blocks(best)
        .first_blocks(first)
        .newest_blocks(newest)
        .dense_below(denseBelow)
        .attention(call)
        .summaries(operands.input("summaries", inputs.requireSummaries(blockSize)));
    return new Call<>(
        stream, operands, args, FlashAttn::flashattn_select_plan, FlashAttn::flashattn_select);
  }
}
