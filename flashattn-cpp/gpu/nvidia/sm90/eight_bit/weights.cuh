// The 8-bit kernel's softmax, which keeps the weights (P) within e4m3's range.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/config.h"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

using StepScores = Fragment<kStepKeys>;
using StepWeights = PackedFragment<kStepKeys / 2>;

// A score of row_max weighs 32, so that eight such weights sum to less than e4m3's limit.
inline constexpr float kRowMaxWeight = 32;
inline constexpr float kLog2RowMaxWeight = 5;
inline constexpr float kLargestWeight = 448;
// A step whose weights sum to less is "faint". They near the end of e4m3's range.
inline constexpr float kFaintSum = 1;

// Updates row_max, and subtracts it from the scores.
FA_DEVICE Rescale subtract_maxima(Softmax& softmax, StepScores& scores) {
  Rescale rescale;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float new_max = fmaxf(softmax.row_max[r], scores.row_max(r));
    rescale.factor[r] = fast_exp2(softmax.row_max[r] - subtrahend(new_max));
    softmax.row_max[r] = new_max;
    softmax.row_sum[r] *= rescale.factor[r];
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) scores.at(r, i) -= subtrahend(new_max);
  }
  return rescale;
}

// Over a lane's weights of one step.
struct WeightSums {
  float rows[2];
  float bound;  // on any one weight

  FA_DEVICE bool may_overflow() const { return bound > kLargestWeight; }
};

// What turns the products of the lane's two rows into the exponents of their weights.
struct Exponents {
  float factors[2];
  float shifts[2];

  // Call it whenever row_max has moved.
  FA_DEVICE void follow(const Softmax& softmax) {
#pragma unroll
    for (int r = 0; r < 2; ++r) shifts[r] = kLog2RowMaxWeight - subtrahend(softmax.row_max[r]);
  }

  FA_DEVICE WeightSums weigh(StepScores& x) const {
    float eights[2][2];
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        x.at(r, i) = fast_exp2(fmaf(x.at(r, i), factors[r], shifts[r]));
        float& sum = eights[r][i / 8];
        sum = i % 8 == 0 ? x.at(r, i) : sum + x.at(r, i);
      }
    }
    return {{eights[0][0] + eights[0][1], eights[1][0] + eights[1][1]},
            fmaxf(fmaxf(eights[0][0], eights[1][0]), fmaxf(eights[0][1], eights[1][1]))};
  }
};

// Moves row_max to the step's maximum after exponentiation, and rescales the weights. It falls only
// in the rows that `may_fall`, which have no output.
FA_DEVICE Rescale correct_row_max(float (&row_max)[2], StepScores& weights, WeightSums& sums,
                                  const bool (&may_fall)[2]) {
  Rescale rescale;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float largest = weights.row_max(r);
    const float least = may_fall[r] ? 0x1p-80F : kRowMaxWeight;
    const float old_max = subtrahend(row_max[r]);
    const float new_max = old_max + fast_log2(fmaxf(largest, least) * (1 / kRowMaxWeight));
    rescale.factor[r] = fast_exp2(old_max - new_max);
    if (largest >= kLargestRescaledSum) rescale.factor[r] = kInfinity;
    if (new_max != old_max) row_max[r] = new_max;
    sums.rows[r] *= rescale.factor[r];
  }
  rescale.apply(weights);
  return rescale;
}

// In the order of TransposedValues' keys.
FA_DEVICE void round_weights(StepScores& x, StepWeights& weights) {
#pragma unroll
  for (int i = 0; i < x.kPerRow; i += 4) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weights.at(r, i / 4) =
          pack_codes<Type::kE4m3>(x.at(r, i), x.at(r, i + 1), x.at(r, i + 2), x.at(r, i + 3));
    }
  }
}

}  // namespace flashattn::gpu::nvidia::sm90
