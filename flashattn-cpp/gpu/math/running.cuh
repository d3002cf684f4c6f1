// The softmax of some of a row's scores, and how such parts are joined.
#pragma once

#include <cfloat>
#include <cmath>

#include "gpu/device/warp.cuh"

namespace flashattn::gpu::online {

// A scale as sign * size, with a positive size. Scores take the sign at once, and the size only
// after their maximum is taken off, so that no finite score overflows and none is rounded.
struct Scale {
  float sign = 1;  // or -1 or 0
  float size = 1;
  float size_log2 = kLog2E;

  static Scale of(float scale) {
    if (scale == 0) return {0};
    const float size = std::fabs(scale);
    return {scale / size, size, lesser(size * kLog2E, FLT_MAX)};
  }

  FA_DEVICE float weight(float difference) const { return fast_exp2(difference * size_log2); }
};

// Scores here have their scale's sign.
struct alignas(8) Running {
  float top;
  float sum;  // of the weights, with 1 for a score of `top`

  FA_DEVICE static Running empty() { return {-kInfinity, 0}; }

  // The weight of a part's top or lse, which is not over `top`. That of an infinite sink is 1.
  FA_DEVICE float weight_of(float score, const Scale& scale) const {
    return score == kInfinity ? 1.0F : scale.weight(score - subtrahend(top));
  }

  // Returns the factor for what was weighted before.
  FA_DEVICE float raise(float score, const Scale& scale) {
    const float old_top = top;
    top = fmaxf(top, score);
    const float factor = weight_of(old_top, scale);
    sum *= factor;
    return factor;
  }

  // Turns scores into weights, and adds them up.
  template <int kCount>
  FA_DEVICE void weigh(float (&x)[kCount], const Scale& scale) {
    const float shift = subtrahend(top);
    float added = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = scale.weight(x[i] - shift);
      added = i == 0 ? x[i] : added + x[i];
    }
    sum += added;
  }

  FA_DEVICE void join(Running other, const Scale& scale) {
    raise(other.top, scale);
    sum += other.sum * weight_of(other.top, scale);
  }

  // Joins each aligned group of `lanes`, a power of two up to kLanes. The whole warp makes the
  // call.
  FA_DEVICE void join_lanes(int lanes, const Scale& scale) {
    float highest = top;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      highest = fmaxf(highest, shuffle_xor(highest, step));
    }
    raise(highest, scale);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      sum += shuffle_xor(sum, step);
    }
  }

  // What turns weights into probabilities.
  FA_DEVICE float normaliser() const { return sum == 0 ? 0.0F : fast_divide(1, sum); }

  FA_DEVICE float lse(const Scale& scale) const { return fmaf(top, scale.size, logf(sum)); }
};

}  // namespace flashattn::gpu::online
