package org.flashattn.distributed;

import org.flashattn.Tensor;

/**
 * The tokens, or the heads, from one to before another. It is empty if the two are in the wrong
 * order.
 */
record Span(long from, long to) {
  static final int TOKEN_AXIS = 1;

  /** One of some consecutive parts of a whole, whose lengths differ by at most 1. */
  static Span part(long whole, long index, long parts) {
    return new Span(whole * index / parts, whole * (index + 1) / parts);
  }

  long length() {
    return Math.max(to - from, 0);
  }

  boolean isEmpty() {
    return to <= from;
  }

  Span within(Span other) {
    return new Span(Math.max(from, other.from), Math.min(to, other.to));
  }

  Span shift(long by) {
    return new Span(from + by, to + by);
  }

  /** Views these tokens of a tensor that is [B, tokens, ...]. */
  Tensor of(Tensor tensor) {
    return tensor.slice(TOKEN_AXIS, from, to);
  }

  /** The shape of a tensor like another, but for its tokens. */
  static long[] shapeWith(long tokens, Tensor like) {
    long[] shape = like.shape();
    shape[TOKEN_AXIS] = tokens;
    return shape;
  }
}
