// The score modifiers. Every kernel applies them in this order: scale or softcap, ALiBi, and then
// the "tables": bias, mask and ranges.
#pragma once

#include "common/attention.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {

// softcap * tanh(score / softcap), with the fast tanh.
class Softcap {
 public:
  // `factor` scales q . k to natural units. The 0.25 keeps fast_divide's divisor under 2^126.
  FA_DEVICE Softcap(float factor, float softcap)
      : inner_(fast_divide(0.25F * factor, 0.25F * softcap)), softcap_(softcap) {}

  FA_DEVICE float tanh_of(float product) const { return fast_tanh(product * inner_); }

  // What the tanh is multiplied by.
  template <Units kUnits>
  FA_DEVICE float bound() const {
    return softcap_ * kUnitFactor<kUnits>;
  }

  template <Units kUnits>
  FA_DEVICE float score_of(float product) const {
    return bound<kUnits>() * tanh_of(product);
  }

  // d(capped score) / d(score).
  FA_DEVICE static float derivative_at(float tanh) { return fmaf(-tanh, tanh, 1); }

 private:
  float inner_;
  float softcap_;
};

// `distance` is from the query's position to the key, with either sign.
FA_DEVICE float add_alibi(float score, float slope, float distance) {
  return fmaf(-slope, fabsf(distance), score);
}

// Adds any bias to scores in natural units. combine(Element{}, table, change) has to replace each
// of a kernel's scores x with change(x, its Element of the table). A bias of 16 bits has kType, or
// else kOtherType.
template <Type kType, Type kOtherType = kType, class Combine>
FA_DEVICE void apply_bias(const Attention& a, const Combine& combine) {
  if (a.bias.data == nullptr) return;
  if (a.bias.type == Type::kFp32) {
    combine(uint32_t{}, a.bias, [](float x, uint32_t bits) { return x + bit_cast<float>(bits); });
  } else {
    combine(uint16_t{}, a.bias, [&](float x, uint32_t bits) {
      const bool other = kOtherType != kType && a.bias.type == kOtherType;
      return x + (other ? unpack<kOtherType>(bits) : unpack<kType>(bits));
    });
  }
}

// Likewise for the bias and then the mask.
template <Type kType, Type kOtherType = kType, class Combine>
FA_DEVICE void apply_tables(const Attention& a, const Combine& combine) {
  apply_bias<kType, kOtherType>(a, combine);
  if (a.mask.data != nullptr) {
    combine(uint8_t{}, a.mask, [](float x, uint32_t seen) { return seen != 0 ? x : -kInfinity; });
  }
}

}  // namespace flashattn::gpu
