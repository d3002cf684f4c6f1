// Turns the 8-bit kernel's products into weights that suit e4m3.
#pragma once

#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The weight of a score at the reference, and its logarithm. Eight of them stay under the largest.
inline constexpr float kRowMaxWeight = 32;
inline constexpr float kWeightLift = 5;
inline constexpr float kLargestWeight = 448;

// What turns a block's products into scores, for the lane's two rows and for each 64 keys.
template <int kKeys>
struct Factors {
  float rows[2];
  float keys[kKeys / 64];

  // That of a fragment's i-th element in row r.
  FA_DEVICE float of(int r, int i) const { return __fmul_rn(rows[r], keys[i / 16]); }

  // Leaves factors of 1.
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

// Raises the references to the largest scores, and subtracts them from those.
template <int kKeys>
FA_DEVICE Rescale subtract_maxima(Softmax& softmax, Fragment<kKeys>& scores) {
  Rescale rescale;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float top = fmaxf(softmax.row_max[r], scores.row_max(r));
    rescale.factor[r] = fast_exp2(softmax.row_max[r] - subtrahend(top));
    softmax.row_max[r] = top;
    softmax.row_sum[r] *= rescale.factor[r];
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) scores.at(r, i) -= subtrahend(top);
  }
  return rescale;
}

// What a lane has seen of a block's weights.
struct WeightSums {
  float rows[2];
  float bound;  // on any one weight
};

FA_DEVICE float2 shifts_of(const Softmax& softmax) {
  return {kWeightLift - subtrahend(softmax.row_max[0]),
          kWeightLift - subtrahend(softmax.row_max[1])};
}

// Makes weights = 2^(products * factors + the row's shift), and adds them to the softmax's sums.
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

// Whether the warp's weights may be too large, or are too small to begin a segment with.
FA_DEVICE bool misfit(const WeightSums& sums, bool begins_segment) {
  bool wrong = sums.bound > kLargestWeight;
  if (begins_segment) {
    wrong |= fminf(sum_across<4>(sums.rows[0]), sum_across<4>(sums.rows[1])) < kRowMaxWeight;
  }
  return __any_sync(kAllLanes, wrong);
}

// Moves the references to the largest scores after the fact: only up, unless a segment begins. The
// softmax's sums include the weights.
template <int kKeys>
FA_DEVICE Rescale refit(Softmax& softmax, Fragment<kKeys>& weights, bool begins_segment) {
  Rescale rescale;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float largest = weights.row_max(r);
    const float least = begins_segment && largest > 0 ? 0x1p-80F : kRowMaxWeight;
    const float step = fmaxf(largest, least) * (1 / kRowMaxWeight);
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
