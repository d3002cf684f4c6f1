// Online softmax. A score's "weight" is exp(score - row_max): its probability before normalising.
#pragma once

#include <cfloat>
#include <cmath>

#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Base-2 scores are multiplied by log2(e). That saves an instruction per weight, but overflows on a
// bias near the lowest float.
enum class Units { kBase2, kNatural };

// What a score in natural units is multiplied by.
template <Units kUnits>
inline constexpr float kUnitFactor = kUnits == Units::kBase2 ? kLog2E : 1.0F;

// The subtraction must not fuse with the product that made the score: a huge score would then
// differ from its own rounded maximum.
template <Units kUnits>
FA_DEVICE float weight_of(float score, float row_max) {
  const float exponent = unfused_sum(score, -subtrahend(row_max));
  return fast_exp2(kUnits == Units::kBase2 ? exponent : exponent * kLog2E);
}

// The softmax scale as sign * size, with size > 0. The sign is applied first, and the size only
// after row_max is subtracted, so that no finite score overflows or is rounded.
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

// The softmax state over some of a row's scores. It is not folded into an lse until the end, since
// a large row_max would round log(row_sum) away. Scores are in natural units; with a Scale, they
// have been multiplied by its sign but not yet by its size.
struct alignas(8) SoftmaxState {
  // With lazy rescaling it is only near the maximum, which gives the same softmax.
  float row_max;
  float row_sum;  // of the weights

  FA_DEVICE static SoftmaxState empty() { return {-kInfinity, 0}; }

  template <Units kUnits>
  FA_DEVICE static SoftmaxState from(float row_max, float row_sum) {
    return {kUnits == Units::kBase2 ? unfused_product(row_max, kLn2) : row_max, row_sum};
  }

  // The weight of a part's row_max or lse, which is at most `row_max`. An infinite sink gets 1.
  FA_DEVICE float weight_of(float score, const Scale& scale) const {
    return score == kInfinity ? 1.0F : scale.weight(score - subtrahend(row_max));
  }

  // Raises row_max to at least `score`. Returns the rescale factor for the output so far.
  FA_DEVICE float raise(float score, const Scale& scale) {
    const float old_max = row_max;
    row_max = fmaxf(row_max, score);
    const float factor = weight_of(old_max, scale);
    row_sum *= factor;
    return factor;
  }

  // Turns scores into weights, and adds them up.
  template <int kCount>
  FA_DEVICE void weigh(float (&x)[kCount], const Scale& scale) {
    const float shift = subtrahend(row_max);
    float added = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = scale.weight(x[i] - shift);
      added = i == 0 ? x[i] : added + x[i];
    }
    row_sum += added;
  }

  FA_DEVICE void merge(SoftmaxState other, const Scale& scale) {
    raise(other.row_max, scale);
    row_sum += other.row_sum * weight_of(other.row_max, scale);
  }

  // All-reduces the states of each aligned group of `lanes`, a power of two. The whole warp calls.
  FA_DEVICE void merge_lanes(int lanes, const Scale& scale) {
    float new_max = row_max;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      new_max = fmaxf(new_max, shuffle_xor(new_max, step));
    }
    raise(new_max, scale);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      row_sum += shuffle_xor(row_sum, step);
    }
  }

  // What turns weights into probabilities.
  FA_DEVICE float normaliser() const { return row_sum == 0 ? 0.0F : fast_divide(1, row_sum); }

  FA_DEVICE float lse(const Scale& scale) const { return fmaf(row_max, scale.size, logf(row_sum)); }
};

}  // namespace flashattn::gpu
