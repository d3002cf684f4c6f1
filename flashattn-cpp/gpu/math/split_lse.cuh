// What gives a finished row's probabilities, also where its lse is too coarse to.
#pragma once

#include "gpu/math/epilogue.cuh"

namespace flashattn::gpu {

// lse as two terms, in natural units, that are subtracted from a score one after the other.
struct alignas(8) SplitLse {
  float row_max;
  float log_sum;

  // An lse as it stands, in the place of row_max. A row that saw nothing gives any score a
  // probability of 0.
  FA_DEVICE static SplitLse of(float lse) { return {lse == -kInfinity ? kInfinity : lse, 0}; }

  // From the maximum and the sum of a row's scores, as the kernel that will use it computes them.
  FA_DEVICE static SplitLse measured(const Attention& a, int head, SoftmaxState keys) {
    const SoftmaxState total = RowEpilogue(a, head, keys).total;
    return {total.row_max, logf(total.row_sum)};
  }

  // The logarithm of a score's probability.
  FA_DEVICE float exponent(float score) const {
    const float x = unfused_sum(score, -row_max) - log_sum;
    return x > 0 ? 0.0F : x;
  }
};

}  // namespace flashattn::gpu
