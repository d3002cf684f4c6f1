// The 8-bit kernel's softmax, which keeps the weights (P) within e4m3's range.
#pragma once

#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A score of row_max weighs 32, so that eight such weights sum to less than e4m3's limit.
inline constexpr float kRowMaxWeight = 32;
inline constexpr float kLog2RowMaxWeight = 5;
inline constexpr float kLargestWeight = 448;

// What turns a block's products into scores, for the lane's two rows and for each 64 keys.
template <int kKeys>
struct Factors {
  float rows[2];
  float keys[kKeys / 64];

  // That of a fragment's i-th element in row r.
  FA_DEVICE float of(int r, int i) const { return __fmul_rn(rows[r], keys[i / 16]); }

  // Resets the factors to 1.
  FA_DEVICE void apply(Fragment<kKeys>& products) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < products.kPerRow; ++i) {
        products.at(r, i) = __fmul_rn(products.at(r, i), of(r, i));
      }
    }
    rows[0] = rows[1] = keys[0] = keys[kKeys / 64 - 1] = 1;
  }
};

// Updates row_max, and subtracts it from the scores.
template <int kKeys>
FA_DEVICE Rescale subtract_maxima(Softmax& softmax, Fragment<kKeys>& scores) {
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

// Over a lane's weights of one block.
struct WeightSums {
  float rows[2];
  float bound;  // on any one weight
};

FA_DEVICE float2 shifts_of(const Softmax& softmax) {
  return {kLog2RowMaxWeight - subtrahend(softmax.row_max[0]),
          kLog2RowMaxWeight - subtrahend(softmax.row_max[1])};
}

// Makes weights = 2^(products * factors + the row's shift), and adds them to row_sum.
template <int kKeys>
FA_DEVICE WeightSums exponentiate(Softmax& softmax, Fragment<kKeys>& x,
                                  const Factors<kKeys>& factors, float2 shifts) {
  WeightSums sums;
#pragma unroll
  for (int first = 0; first < x.kPerRow; first += 8) {
    float part[2];
#pragma unroll
    for (int i = first; i < first + 8; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        x.at(r, i) = fast_exp2(fmaf(x.at(r, i), factors.of(r, i), r == 0 ? shifts.x : shifts.y));
        part[r] = i == first ? x.at(r, i) : part[r] + x.at(r, i);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) sums.rows[r] = first == 0 ? part[r] : sums.rows[r] + part[r];
    sums.bound = first == 0 ? fmaxf(part[0], part[1]) : fmaxf(sums.bound, fmaxf(part[0], part[1]));
  }
  softmax.row_sum[0] += sums.rows[0];
  softmax.row_sum[1] += sums.rows[1];
  return sums;
}

// Whether the warp's weights may overflow e4m3, or are too small to begin an interval.
FA_DEVICE bool out_of_range(const WeightSums& sums, bool begins_interval) {
  bool wrong = sums.bound > kLargestWeight;
  if (begins_interval) {
    wrong |= fminf(sum_across<4>(sums.rows[0]), sum_across<4>(sums.rows[1])) < kRowMaxWeight;
  }
  return __any_sync(kAllLanes, wrong);
}

// Moves row_max to the block's maximum after exponentiation, and rescales the weights. It only
// rises, unless an interval begins. row_sum already includes the weights.
template <int kKeys>
FA_DEVICE Rescale correct_row_max(Softmax& softmax, Fragment<kKeys>& weights,
                                  bool begins_interval) {
  Rescale rescale;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float max_weight = weights.row_max(r);
    const float least = begins_interval && max_weight > 0 ? 0x1p-80F : kRowMaxWeight;
    const float step = fmaxf(max_weight, least) * (1 / kRowMaxWeight);
    rescale.factor[r] = __fdividef(1, step);
    softmax.row_max[r] += __log2f(step);
    softmax.row_sum[r] *= rescale.factor[r];
  }
  rescale.apply(weights);
  return rescale;
}

// In the order of TransposedValues' keys.
template <int kKeys>
FA_DEVICE void round_weights(Fragment<kKeys>& x, PackedFragment<kKeys / 2>& weights) {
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
