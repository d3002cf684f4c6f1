package org.flashattn.samples.tools.replay;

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

  /**
   * Spells the lists out as a mask, [B, Hq, longest Sq, blocks in the longest Sk].
   *
   * @param queryOffsets those of a ragged q, whose lists are packed
   */
  Tensor asMask(DeviceStream stream, Tensor lists, Optional<int[]> queryOffsets, long[] scores) {
    stream.synchronize(); // Reports bad offsets before they cut the lists.
    int queries = (int) scores[2];
    int blocks = (int) ((scores[3] + blockSize - 1) / blockSize);
    int entries = (int) lists.size(-1);
    Tensor mask = stream.tensor(DataType.BOOL, scores[0], scores[1], queries, blocks);
    for (int sequence = 0; mask.elements() > 0 && sequence < scores[0]; sequence++) {
      Tensor own =
          queryOffsets.isEmpty()
              ? lists.select(0, sequence)
              : lists
                  .slice(0, queryOffsets.get()[sequence], queryOffsets.get()[sequence + 1])
                  .transpose(0, 1);
      for (int head = 0; head < scores[1]; head++) {
        int[] chosen = own.select(0, head).toIntArray();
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
