// Online softmax over fragments of scores.
#pragma once

#include "gpu/math/epilogue.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// Limits of lazy rescaling, where row_max is not the true maximum.
inline constexpr float kLargestFp16Weight = 0x1p15F;
inline constexpr float kLargestBf16Weight = 0x1p30F;
// Beyond this row_sum, its inverse would underflow.
inline constexpr float kLargestSum = 0x1p120F;
// From this sum of weights on, the factor that rescales it may underflow to 0 and erase it. It is
// made infinite instead, so that the tile runs again.
inline constexpr float kLargestRescaledSum = 0x1p100F;
// Beyond this row_max, fusing the scale with the subtraction visibly changes the weights, so every
// step has to use the unfused weight_of.
inline constexpr float kLargestRowMax = 1024;
// If all steps fuse them, the weights agree, and up to here the largest is within 2^+-1.
inline constexpr float kLargestFusedRowMax = 0x1p24F;

// What a row's earlier weights, and so its output, have to be multiplied by.
struct Rescale {
  float factor[2];

  // Whether any row of the warp needs it.
  FA_DEVICE bool is_needed() const {
    return __any_sync(kAllLanes, factor[0] != 1 || factor[1] != 1);
  }

  template <int kColumns>
  FA_DEVICE void apply(Fragment<kColumns>& out) const {
    out.scale_row(0, factor[0]);
    out.scale_row(1, factor[1]);
  }
};

// The state of a lane's two rows. A key's weight is weight_of(score, row_max). Any row_max
// gives the same softmax, as long as no weight overflows and the largest does not underflow.
template <Units kUnits>
struct SoftmaxIn {
  float row_max[2] = {-kInfinity, -kInfinity};
  float row_sum[2] = {0, 0};  // of this lane's weights only

  // The whole warp makes the call.
  FA_DEVICE SoftmaxState state(int r) const {
    return SoftmaxState::from<kUnits>(row_max[r], sum_across<4>(row_sum[r]));
  }

  // The online softmax step: raises row_max to the maximum so far, and turns scores into weights.
  template <int kColumns>
  FA_DEVICE Rescale absorb(Fragment<kColumns>& scores) {
    return absorb_by(scores, 1, [&](float x, int r) { return weight_of<kUnits>(x, row_max[r]); });
  }

  // Likewise from products, whose positive `scale` it fuses with the subtraction.
  template <int kColumns>
  FA_DEVICE Rescale absorb_fused(Fragment<kColumns>& products, float scale) {
    return absorb_by(products, scale, [&](float x, int r) {
      return fast_exp2(fmaf(x, scale, -subtrahend(row_max[r])) * kToBase2);
    });
  }

  // Likewise with lazy rescaling: row_max stays until a score of the warp exceeds it by more than
  // `slack`, so most steps need no shuffle and no rescale. It takes the lane's first kRows rows.
  template <int kRows = 2, int kColumns>
  FA_DEVICE Rescale absorb_lazily(Fragment<kColumns>& scores, float slack) {
    Rescale rescale{{1, 1}};
    float own[kRows];
    bool is_over = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      own[r] = scores.own_max(r);
      // A huge row_max would round its sum with the slack up.
      is_over |= unfused_sum(own[r], -row_max[r]) > slack;
    }
    if (any_lane(is_over)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float new_max = fmaxf(row_max[r], max_across<4>(own[r]));
        rescale.factor[r] = weight_of<kUnits>(row_max[r], new_max);
        row_max[r] = new_max;
        row_sum[r] *= rescale.factor[r];
      }
    }
    float added[2];
    weigh<kRows>(scores, added, [&](float x, int r) { return weight_of<kUnits>(x, row_max[r]); });
#pragma unroll
    for (int r = 0; r < kRows; ++r) row_sum[r] += added[r];
    return rescale;
  }

  // Whether a row of the warp is "blind": it has seen no key, and so has no row_max.
  FA_DEVICE bool has_blind_rows() const {
    return any_lane(fminf(row_max[0], row_max[1]) == -kInfinity);
  }

  // Gives each blind row the largest of its scores. `scale` is positive. Returns has_blind_rows().
  template <int kColumns>
  FA_DEVICE bool adopt_first_max(Fragment<kColumns>& products, float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float largest = products.row_max(r) * scale;
      if (row_max[r] == -kInfinity) row_max[r] = largest;
    }
    return has_blind_rows();
  }

  // Scales products and subtracts the current row_max, in one FMA each. The result is in base 2.
  template <bool kMayBeBlind = false, int kColumns>
  FA_DEVICE void shift(Fragment<kColumns>& products, float scale) const {
    const float by[] = {(kMayBeBlind ? subtrahend(row_max[0]) : row_max[0]) * kToBase2,
                        (kMayBeBlind ? subtrahend(row_max[1]) : row_max[1]) * kToBase2};
    scale *= kToBase2;
#pragma unroll
    for (int i = 0; i < products.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) products.at(r, i) = fmaf(products.at(r, i), scale, -by[r]);
    }
  }

  // Turns shifted scores into weights, and gives this lane's sum of them for each row.
  template <int kColumns>
  FA_DEVICE static void exponentiate(Fragment<kColumns>& scores, float (&added)[2]) {
    weigh<2>(scores, added, [](float x, int /*r*/) { return fast_exp2(x); });
  }

  // Raises row_max after exponentiation, in the rows whose new weights sum to more than `limit` in
  // some lane, so that this sum becomes 1.
  template <int kColumns>
  FA_DEVICE Rescale lower_weights(Fragment<kColumns>& weights, const float (&added)[2],
                                  float limit) {
    Rescale rescale;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float largest = max_across<4>(added[r]);
      const float new_max = row_max[r] + __log2f(largest) * (1 / kToBase2);
      const bool too_large = largest > limit;
      rescale.factor[r] = too_large ? fast_exp2((row_max[r] - new_max) * kToBase2) : 1.0F;
      if (largest >= kLargestRescaledSum) rescale.factor[r] = kInfinity;
      row_max[r] = too_large ? new_max : row_max[r];
      row_sum[r] *= rescale.factor[r];
    }
    rescale.apply(weights);
    return rescale;
  }

 private:
  static constexpr float kToBase2 = kUnits == Units::kBase2 ? 1 : kLog2E;

  template <int kColumns, class Weight>
  FA_DEVICE Rescale absorb_by(Fragment<kColumns>& scores, float scale, const Weight& weight) {
    Rescale rescale;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float new_max = fmaxf(row_max[r], scores.row_max(r) * scale);
      rescale.factor[r] = weight_of<kUnits>(row_max[r], new_max);
      row_max[r] = new_max;
    }
    float added[2];
    weigh<2>(scores, added, weight);
#pragma unroll
    for (int r = 0; r < 2; ++r) row_sum[r] = row_sum[r] * rescale.factor[r] + added[r];
    return rescale;
  }

  // Replaces each score x in row r with weight(x, r), and gives this lane's sum of them.
  template <int kRows, int kColumns, class Weight>
  FA_DEVICE static void weigh(Fragment<kColumns>& scores, float (&added)[2], const Weight& weight) {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        scores.at(r, i) = weight(scores.at(r, i), r);
        added[r] = i == 0 ? scores.at(r, i) : added[r] + scores.at(r, i);
      }
    }
  }
};

using Softmax = SoftmaxIn<Units::kBase2>;

}  // namespace flashattn::gpu::nvidia
