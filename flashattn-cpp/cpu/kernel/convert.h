// Moves rows of a tensor to and from packed fp32, with the results of common/numbers.h.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Words widen(Halves x) {
#if FA_LANES == 16
  return cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, cast<__m256i>(x)));
#elif FA_LANES == 8
  return cast<Words>(_mm256_cvtepu16_epi32(cast<__m128i>(x)));
#elif defined(FA_NEON)
  return vmovl_u16(x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

FA_INLINE Floats from_bf16(Halves x) { return cast<Floats>(widen(x) << 16); }

FA_INLINE Halves to_bf16(Floats x) {
  const auto bits = cast<Words>(x);
  const Words rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  const Integers is_nan = cast<Integers>(bits & 0x7FFFFFFFU) > 0x7F800000;
  return __builtin_convertvector(is_nan ? Words{} + 0x7FC0U : rounded, Halves);
}

FA_INLINE Floats from_fp16(Halves x) {
#if FA_LANES == 16
  return _mm512_maskz_cvtph_ps(kAllLanes, cast<__m256i>(x));
#elif FA_LANES == 8
  return _mm256_cvtph_ps(cast<__m128i>(x));
#elif defined(FA_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
  const Words bits = widen(x);
  const auto magnitude = cast<Integers>(bits & 0x7FFFU);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
  Integers y = (magnitude << 13) + (112 << 23);
  y = magnitude < 0x400 ? cast<Integers>(subnormal) : y;
  y = magnitude >= 0x7C00 ? y | 0x7F800000 : y;
  return cast<Floats>(cast<Words>(y) | ((bits & 0x8000U) << 16));
#endif
}

FA_INLINE Halves to_fp16(Floats x) {
#if FA_LANES == 16
  return cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
#elif FA_LANES == 8
  return cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FA_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  Halves y{};
  for (int i = 0; i < kLanes; ++i) y[i] = flashattn::to_fp16(x[i]);
  return y;
#endif
}

// How many leading elements can be moved as whole vectors.
FA_INLINE int in_vectors(Slice slice) { return slice.stride == 1 ? slice.count & -kLanes : 0; }

FA_INLINE void read_row(Slice from, float* to) {
  const int whole = in_vectors(from);
  const auto* floats = static_cast<const float*>(from.data);
  const auto* halves = static_cast<const uint16_t*>(from.data);
  if (from.type == Type::kFp32) {
    for (int i = 0; i < whole; i += kLanes) store(to + i, load<Floats>(floats + i));
  } else if (from.type == Type::kBf16) {
    for (int i = 0; i < whole; i += kLanes) store(to + i, from_bf16(load<Halves>(halves + i)));
  } else {
    for (int i = 0; i < whole; i += kLanes) store(to + i, from_fp16(load<Halves>(halves + i)));
  }
  for (int i = whole; i < from.count; ++i)
    to[i] = load_float(from.data, from.type, i * from.stride);
}

FA_INLINE void write_row(Slice to, const float* from) {
  const int whole = in_vectors(to);
  auto* floats = static_cast<float*>(to.data);
  auto* halves = static_cast<uint16_t*>(to.data);
  if (to.type == Type::kFp32) {
    for (int i = 0; i < whole; i += kLanes) store(floats + i, load<Floats>(from + i));
  } else if (to.type == Type::kBf16) {
    for (int i = 0; i < whole; i += kLanes) store(halves + i, to_bf16(load<Floats>(from + i)));
  } else {
    for (int i = 0; i < whole; i += kLanes) store(halves + i, to_fp16(load<Floats>(from + i)));
  }
  for (int i = whole; i < to.count; ++i) store_float(to.data, to.type, i * to.stride, from[i]);
}

}  // namespace flashattn::cpu::FA_TARGET
