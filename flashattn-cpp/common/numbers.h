// Element types, and scalar conversions between them and fp32.
#pragma once

#include "common/portability.h"

namespace flashattn {

// The floating-point types that sums are made of come first, and the quantised ones last.
enum class Type : int32_t {
  kFp32,
  kFp16,
  kBf16,
  kInt32,
  kBool,
  kInt8,
  kUint8,
  kUint4x2,
  kE4m3,
  kE5m2,
  kMla656
};

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNaN = __builtin_nanf("");
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

FA_INLINE constexpr bool is_floating(Type type) { return type <= Type::kBf16; }

FA_INLINE constexpr bool is_quantised(Type type) { return type >= Type::kInt8; }

FA_INLINE constexpr bool is_quantised_integer(Type type) {
  return Type::kInt8 <= type && type <= Type::kUint4x2;
}

FA_INLINE bool is_finite(float x) { return -kInfinity < x && x < kInfinity; }

FA_INLINE constexpr int bytes_of(Type type) {
  if (type >= Type::kBool) return 1;
  return type == Type::kFp16 || type == Type::kBf16 ? 2 : 4;
}

FA_INLINE constexpr int channels_per_element(Type type) { return type == Type::kUint4x2 ? 2 : 1; }

inline const char* name_of(Type type) {
  static constexpr const char* kNames[] = {"fp32",  "fp16",    "bf16", "int32", "bool",  "int8",
                                           "uint8", "uint4x2", "e4m3", "e5m2",  "mla656"};
  return kNames[static_cast<int>(type)];
}

FA_INLINE float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

FA_INLINE uint16_t to_bf16(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

FA_INLINE float from_fp16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  float x = bit_cast<float>((magnitude << 13) + (112U << 23));
  if (magnitude < 0x400U) x = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x7C00U) x = bit_cast<float>((magnitude << 13) | 0x7F800000U);
  return (bits & 0x8000U) != 0 ? -x : x;
}

FA_INLINE uint16_t to_fp16(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  uint32_t half = 0;
  if (magnitude > 0x7F800000U) {
    half = 0x7E00U;
  } else if (magnitude >= 0x47800000U) {
    half = 0x7C00U;
  } else if (magnitude < 0x38800000U) {
    // Adding 0.5 rounds to a multiple of 2^-24, the step between fp16's subnormals.
    half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  } else {
    half = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<uint16_t>(half | ((bits >> 16) & 0x8000U));
}

// Reads element `index` of an array of floating-point numbers.
FA_INLINE float load_float(const void* data, Type type, int64_t index) {
  if (type == Type::kFp32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == Type::kBf16 ? from_bf16(bits) : from_fp16(bits);
}

FA_INLINE void store_float(void* data, Type type, int64_t index, float x) {
  if (type == Type::kFp32) {
    static_cast<float*>(data)[index] = x;
  } else {
    static_cast<uint16_t*>(data)[index] = type == Type::kBf16 ? to_bf16(x) : to_fp16(x);
  }
}

}  // namespace flashattn
