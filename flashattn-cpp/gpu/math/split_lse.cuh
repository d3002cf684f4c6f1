// Recomputes probabilities from an lse, even a "coarse" one: too large for fp32 to hold accurately.
#pragma once

#include "gpu/math/epilogue.cuh"

namespace flashattn::gpu {

// lse as two terms, in natural units, that are subtracted from a score one after the other.
struct alignas(8) SplitLse {
  float row_max;
  float log_sum;

  // For an lse that is not coarse. A row that saw no key gives every score a probability of 0.
  FA_DEVICE static SplitLse of(float lse) { return {lse == -kInfinity ? kInfinity : lse, 0}; }

  // For a coarse one (is_coarse): from a state recomputed with the very scores that will use it.
  FA_DEVICE static SplitLse measured(const Attention& a, int head, SoftmaxState keys) {
    const SoftmaxState state = RowEpilogue(a, head, keys).state;
    return {state.row_max, logf(state.row_sum)};
  }

  // The logarithm of a score's probability.
  FA_DEVICE float exponent(float score) const {
    const float x = unfused_sum(score, -row_max) - log_sum;
    return x > 0 ? 0.0F : x;
  }
};

}  // namespace flashattn::gpu
