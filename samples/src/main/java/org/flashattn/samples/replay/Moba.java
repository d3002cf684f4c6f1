package org.flashattn.samples.replay;

import java.util.Optional;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** The options {@code moba_block} and {@code moba_topk}. */
record Moba(int blockSize, BlockSelection selection) {
  static Optional<Moba> of(Request request) {
    return request.pair("moba_block", "moba_topk", Moba::of);
  }

  private static Moba of(int blockSize, int topK) {
    try {
      return new Moba(blockSize, BlockSelection.moba(blockSize, topK));
    } catch (IllegalArgumentException e) {
      throw new IllegalArgumentException(
          "options 'moba_block' and 'moba_topk' do not suit MoBA: " + e.getMessage(), e);
    }
  }

  /** Returns the selection for scores that are [B, Hq, longest Sq, longest Sk]. */
  BlockSelection selectionFor(long[] scores) {
    return selection.maxQueries((int) Math.max(scores[2], 1));
  }

  /** Spells the lists out as a mask, [B, Hq, longest Sq, blocks in the longest Sk]. */
  Tensor asMask(DeviceStream stream, Tensor lists, long[] scores) {
    int queries = (int) scores[2];
    int blocks = (int) ((scores[3] + blockSize - 1) / blockSize);
    int entries = (int) lists.size(3);
    Tensor mask = stream.tensor(DataType.BOOL, scores[0], scores[1], queries, blocks);
    for (int sequence = 0; queries > 0 && sequence < scores[0]; sequence++) {
      for (int head = 0; head < scores[1]; head++) {
        int[] chosen = lists.select(0, sequence).select(0, head).slice(0, 0, queries).toIntArray();
        boolean[] kept = new boolean[Math.multiplyExact(queries, blocks)];
        for (int i = 0; i < chosen.length; i++) {
          if (chosen[i] >= 0) {
            kept[i / entries * blocks + chosen[i]] = true;
          }
        }
        mask.select(0, sequence).select(0, head).copyFrom(kept);
      }
    }
    return mask;
  }
}
