package org.flashattn.samples.check;

import org.flashattn.Tensor;

/**
 * One query in one head.
 *
 * @param sequence its sequence
 * @param head its head
 * @param row its number among its sequence's queries
 * @param position the number of its own key, since the queries are the sequence's last tokens
 */
public record Place(int sequence, int head, int row, int position) {
  /** Views its row of a tensor that is laid out as q. */
  Tensor in(Tensor tensor, Shape shape) {
    return shape.headOf(tensor, sequence, head).select(0, row);
  }

  @Override
  public String toString() {
    return "query " + row + " of head " + head + " of sequence " + sequence;
  }
}
