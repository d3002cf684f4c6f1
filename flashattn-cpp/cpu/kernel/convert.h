// Moves rows of a tensor to and from packed fp32, with the results of common/numbers.h.
#pragma once

#include <type_traits>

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

FA_INLINE Bytes low_bytes(Words x) {
#if FA_LANES == 16
  return cast<Bytes>(_mm512_maskz_cvtepi32_epi8(kAllLanes, cast<__m512i>(x)));
#else
  // GCC takes the lanes apart if it has to narrow them by more than half at once.
  return __builtin_convertvector(__builtin_convertvector(x, Halves), Bytes);
#endif
}

FA_INLINE Floats from_bf16(Halves x) { return cast<Floats>(widen(x) << 16); }

FA_INLINE Halves to_bf16(Floats x) {
#if FA_LANES == 16
  // The same steps as below, with masks, in two thirds of the instructions.
  const auto bits = cast<__m512i>(x);
  const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
  const __mmask16 is_odd = _mm512_mask_test_epi32_mask(is_number, bits, _mm512_set1_epi32(0x10000));
  __m512i rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7FC00000), is_number, bits,
                                          _mm512_set1_epi32(0x7FFF));
  rounded = _mm512_mask_add_epi32(rounded, is_odd, rounded, _mm512_set1_epi32(1));
  const auto high_halves = cast<__m512i>(lane_numbers(EachLane{}) * 0x40004 + 0x30001);
  const __m512i halves = _mm512_maskz_permutexvar_epi16(~0U, high_halves, rounded);
  return cast<Halves>(__builtin_shufflevector(halves, halves, 0, 1, 2, 3));
#else
  const auto bits = cast<Words>(x);
  const Words rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  const Integers is_nan = cast<Integers>(bits & 0x7FFFFFFFU) > 0x7F800000;
  return __builtin_convertvector(is_nan ? Words{} + 0x7FC0U : rounded, Halves);
#endif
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
  // The instructions would keep a NaN's payload.
  const Integers is_nan = cast<Integers>(absolute(x)) > 0x7F800000;
  x = is_nan ? cast<Floats>((cast<Words>(x) & 0x80000000U) | 0x7FC00000U) : x;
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

// Calls move(i) for vectors of elements that cover the slice, the last of which may overlap the one
// before. Returns false instead if the slice is strided, or shorter than a vector.
template <class Move>
FA_INLINE bool move_vectors(Slice slice, const Move& move) {
  if (in_vectors(slice) == 0) return false;
  const int last = slice.count - kLanes;
  for (int i = 0; i < last; i += kLanes) move(i);
  move(last);
  return true;
}

template <Type kType>
using TypeTag = std::integral_constant<Type, kType>;

// Calls `body` with the TypeTag of fp32, bf16 or fp16.
template <class Body>
FA_INLINE auto with_unquantised(Type type, const Body& body) {
  if (type == Type::kFp32) return body(TypeTag<Type::kFp32>{});
  if (type == Type::kBf16) return body(TypeTag<Type::kBf16>{});
  return body(TypeTag<Type::kFp16>{});
}

// These two move a vector of such elements, from the i-th on.

template <Type kType>
FA_INLINE Floats read_vector(TypeTag<kType> /*type*/, const void* row, ptrdiff_t i) {
  if (kType == Type::kFp32) return load<Floats>(static_cast<const float*>(row) + i);
  const auto halves = load<Halves>(static_cast<const uint16_t*>(row) + i);
  return kType == Type::kBf16 ? from_bf16(halves) : from_fp16(halves);
}

template <Type kType>
FA_INLINE void write_vector(TypeTag<kType> /*type*/, void* row, ptrdiff_t i, Floats x) {
  if (kType == Type::kFp32) return store(static_cast<float*>(row) + i, x);
  store(static_cast<uint16_t*>(row) + i, kType == Type::kBf16 ? to_bf16(x) : to_fp16(x));
}

FA_INLINE void read_row(Slice from, float* to) {
  const bool moved = with_unquantised(from.type, [&](auto type) FA_INLINE_LAMBDA {
    return move_vectors(
        from, [&](int i) FA_INLINE_LAMBDA { store(to + i, read_vector(type, from.data, i)); });
  });
  if (moved) return;
  for (int i = 0; i < from.count; ++i) to[i] = load_float(from.data, from.type, i * from.stride);
}

// Pads a row that is not empty with zeros, to whole vectors.
FA_INLINE void read_padded(Slice from, float* to) {
  store(to + ((from.count - 1) & -kLanes), Floats{});
  read_row(from, to);
}

FA_INLINE void write_row(Slice to, const float* from) {
  const bool moved = with_unquantised(to.type, [&](auto type) FA_INLINE_LAMBDA {
    return move_vectors(to, [&](int i) FA_INLINE_LAMBDA {
      write_vector(type, to.data, i, load<Floats>(from + i));
    });
  });
  if (moved) return;
  for (int i = 0; i < to.count; ++i) store_float(to.data, to.type, i * to.stride, from[i]);
}

}  // namespace flashattn::cpu::FA_TARGET
