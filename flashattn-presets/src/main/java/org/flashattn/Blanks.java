package org.flashattn;

import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_HEAD_SIZE;

/** A stream's stand-ins for tensors that a call requires and its caller has no use for. */
final class Blanks {
  static final int PAGE_SIZE = 16;

  private final Tensor zero;
  private final Tensor page;

  Blanks(Allocations allocations) {
    page = allocations.tensor(DataType.FP32, PAGE_SIZE, FLASHATTN_MAX_HEAD_SIZE);
    zero = allocations.tensor(DataType.FP32, 1).copyFrom(new float[1]);
  }

  Tensor zeros(DataType type, long... shape) {
    return zero.reinterpret(type, 1).broadcast(shape);
  }

  /** A cache of one page and one head, to be written and never read. */
  Tensor page(DataType type, long channels) {
    return page.reinterpret(type, 1, PAGE_SIZE, 1, Math.min(channels, FLASHATTN_MAX_HEAD_SIZE));
  }
}
