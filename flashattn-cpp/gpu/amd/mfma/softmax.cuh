// Online softmax in natural units, for a query whose scores lie in the four lanes of a column.
#pragma once

#include "gpu/amd/mfma/matrix.cuh"
#include "gpu/math/scores.cuh"

namespace flashattn::gpu::amd {

struct Softmax {
  float largest = -kInfinity;  // of the scores so far
  float sum = 0;               // of this lane's weights only

  // Turns scores into weights, and gives what the earlier ones have to be multiplied by. Lanes
  // exchange nothing unless one of the wave's rows has a new maximum.
  template <int kStrips>
  FA_DEVICE float absorb(Quad (&scores)[kStrips]) {
    float top = largest;
#pragma unroll
    for (const Quad& x : scores) top = fmaxf(top, largest_of(x));
    float factor = 1;
    if (any_lane(top > largest)) {
      top = column_max(top);
      factor = weight_of<Units::kNatural>(largest, top);
      largest = top;
    }
    sum *= factor;
#pragma unroll
    for (Quad& x : scores) {
#pragma unroll
      for (int e = 0; e < 4; ++e) x[e] = weight_of<Units::kNatural>(x[e], largest);
      sum += sum_of(x);
    }
    return factor;
  }

  FA_DEVICE RowTotal total() const { return {largest, column_sum(sum)}; }
};

// gfx90a's matrix cores take subnormal numbers for 0, and would lose fp16 weights under 2^-14.
template <Type kType>
inline constexpr float kWeightGain = kType == Type::kFp16 ? 0x1p15F : 1;

// Operand B of the second product: weights of at most 1, times kWeightGain.
template <Type kType>
FA_DEVICE Operand round_weights(Quad weights) {
  if constexpr (kType == Type::kBf16) {
    // Only gfx950 can convert to bf16, and rounding ties to even takes three times as long.
    const Words<4> bits = bit_cast<Words<4>>(weights) + 0x8000U;
    return {high_halves(bits[0], bits[1]), high_halves(bits[2], bits[3])};
  } else {
    return pack_quad<kType>(weights * kWeightGain<kType>);
  }
}

// Values that have a scale for each token pass it on to their weights, in units of the largest
// scale so far, so that the weights stay at most 1.
class ValueUnit {
 public:
  FA_DEVICE explicit ValueUnit(bool by_token) : unit_(by_token ? 1e-30F : 1.0F) {}

  // Brings each lane's scale to the unit, which it may raise. Gives what the earlier sums have to
  // be multiplied by.
  FA_DEVICE float absorb(float& scale) {
    float factor = 1;
    if (any_lane(fabsf(scale) > unit_)) {
      const float raised = largest_of_lanes(fabsf(scale));
      factor = fast_divide(unit_, raised);
      unit_ = raised;
    }
    scale = fast_divide(scale, unit_);
    return factor;
  }

  FA_DEVICE float get() const { return unit_; }

 private:
  float unit_;
};

}  // namespace flashattn::gpu::amd
