package org.flashattn.samples.layer;

import java.util.BitSet;
import java.util.function.IntBinaryOperator;
import org.flashattn.AttentionInputs;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * A layer whose keys and values can be read a few at a time, for sequences too long to read whole.
 *
 * @param pageOf gives the index on k's first axis, for a sequence and a key
 * @param pageSize the size of k's second axis
 */
record BlockSource(
    DeviceStream stream,
    LayerShape shape,
    AttentionInputs inputs,
    Tensor q,
    Tensor out,
    Reader keys,
    Reader values,
    IntBinaryOperator pageOf,
    int pageSize) {
  /** Reads some of one head's tokens as packed rows. */
  interface Reader {
    float[] read(int sequence, int keyHead, BitSet tokens);
  }

  /** One query in one head. */
  record Query(int sequence, int head, int row) {
    /** Views its row of a tensor that is [B, Sq, Hq, D]. */
    Tensor in(Tensor tensor) {
      return tensor.select(0, sequence).select(0, row).select(0, head);
    }

    @Override
    public String toString() {
      return "query " + row + " of head " + head + " of sequence " + sequence;
    }
  }

  int length() {
    return shape.lengths().get(0);
  }

  int position(Query query) {
    return length() - (int) q.size(1) + query.row();
  }

  int keyHead(Query query) {
    return query.head() / (shape.queryHeads() / shape.keyHeads());
  }
}
