// Scalar conversions between fp32 and the quantised types, before any scale or zero point.
#pragma once

#include "common/numbers.h"

namespace flashattn {

// The least and the greatest finite value of a quantised type.
FA_INLINE constexpr float highest_of(Type type) {
  switch (type) {
    case Type::kInt8:
      return 127;
    case Type::kUint8:
      return 255;
    case Type::kUint4x2:
      return 15;
    case Type::kE4m3:
      return 448;
    default:
      return 57344;
  }
}

FA_INLINE constexpr float lowest_of(Type type) {
  if (type == Type::kUint8 || type == Type::kUint4x2) return 0;
  return type == Type::kInt8 ? -128 : -highest_of(type);
}

// `code` is a byte, or half of one for uint4x2.
FA_INLINE float from_code(Type type, uint32_t code) {
  switch (type) {
    case Type::kInt8:
      return static_cast<int8_t>(code);
    case Type::kE5m2:
      return from_fp16(static_cast<uint16_t>(code << 8));
    case Type::kE4m3:
      if ((code & 0x7FU) == 0x7FU) return kNaN;
      return 256 * from_fp16(static_cast<uint16_t>((code & 0x80U) << 8 | (code & 0x7FU) << 7));
    default:
      return static_cast<float>(code);
  }
}

// The fp8 code of a magnitude within the type's range, rounded to nearest even.
template <int kFractionBits, int kBias>
FA_INLINE uint32_t fp8_magnitude(float x) {
  constexpr int kDropped = 23 - kFractionBits;
  constexpr uint32_t kRebias = (127U - kBias) << 23;
  const auto bits = bit_cast<uint32_t>(x);
  if (bits < kRebias + (1U << 23)) {
    // The last place of this sum is the step between subnormals.
    constexpr uint32_t kRounder = kRebias + ((kDropped + 1U) << 23);
    return bit_cast<uint32_t>(x + bit_cast<float>(kRounder)) - kRounder;
  }
  return (bits - kRebias + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U)) >> kDropped;
}

// Rounds to nearest even and saturates. NaN stays NaN in fp8, and is 0 in the integer types.
FA_INLINE uint32_t to_code(Type type, float x) {
  const bool is_fp8 = type == Type::kE4m3 || type == Type::kE5m2;
  if (x != x) return is_fp8 ? 0x7F : 0;
  x = clamped(x, lowest_of(type), highest_of(type));
  if (!is_fp8) return bit_cast<uint32_t>(x + 0x1.8p23F) & 0xFFU;
  const auto bits = bit_cast<uint32_t>(x);
  const auto magnitude = bit_cast<float>(bits & 0x7FFFFFFFU);
  return (bits >> 31 << 7) |
         (type == Type::kE4m3 ? fp8_magnitude<3, 7>(magnitude) : fp8_magnitude<2, 15>(magnitude));
}

}  // namespace flashattn
