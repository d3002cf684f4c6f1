// Online softmax in natural units, for a query whose scores lie in the four lanes of a column.
#pragma once

#include "gpu/amd/mfma/matrix.cuh"
#include "gpu/math/epilogue.cuh"

namespace flashattn::gpu::amd {

struct Softmax {
  float row_max = -kInfinity;  // of the scores so far
  float row_sum = 0;           // of this lane's weights only

  // Turns scores into weights, and returns the rescale factor. Lanes shuffle only if one of the
  // wave's rows has a new maximum.
  template <int kFragments>
  FA_DEVICE float absorb(Quad (&scores)[kFragments]) {
    float new_max = row_max;
#pragma unroll
    for (const Quad& x : scores) new_max = fmaxf(new_max, largest_of(x));
    float factor = 1;
    if (any_lane(new_max > row_max)) {
      new_max = column_max(new_max);
      factor = weight_of<Units::kNatural>(row_max, new_max);
      row_max = new_max;
    }
    row_sum *= factor;
#pragma unroll
    for (Quad& x : scores) {
#pragma unroll
      for (int e = 0; e < 4; ++e) x[e] = weight_of<Units::kNatural>(x[e], row_max);
      row_sum += sum_of(x);
    }
    return factor;
  }

  FA_DEVICE SoftmaxState state() const { return {row_max, column_sum(row_sum)}; }
};

// gfx90a's matrix cores flush subnormal numbers to 0, and would lose fp16 weights under 2^-14.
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

// Folds per-token V scales into the weights, relative to the largest scale so far (the "unit"), so
// that the weights stay at most 1.
class ValueUnit {
 public:
  FA_DEVICE explicit ValueUnit(bool by_token) : unit_(by_token ? 1e-30F : 1.0F) {}

  // Divides each lane's scale by the unit, which it may raise first. Returns the rescale factor.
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
