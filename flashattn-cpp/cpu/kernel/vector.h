// Vectors of FA_LANES numbers, and the few operations on them that have no operator.
//
// Each file in targets/ compiles the headers of this folder with its own instructions. The linker
// keeps just one copy of an inline function, so all that is defined here lives in the target's own
// namespace, and calls nothing outside it but FA_INLINE functions, intrinsics and the C library.
#pragma once

#include <cstddef>
#include <utility>

#include "common/numbers.h"

#if FA_LANES > 4
#include <immintrin.h>
#elif defined(FA_NEON)
#include <arm_neon.h>
#endif

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define FA_UNROLL _Pragma("GCC unroll 16")
#define FA_INLINE_LAMBDA __attribute__((always_inline))

namespace flashattn::cpu::FA_TARGET {

inline constexpr int kLanes = FA_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;
// GCC 12 wrongly warns of uninitialised values in the AVX-512 intrinsics that take no mask.
inline constexpr uint16_t kAllLanes = 0xFFFF;

// The same bits as another type of vector.
template <class To, class From>
FA_INLINE To cast(From x) {
  return reinterpret_cast<To>(x);
}

template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T>
FA_INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
FA_INLINE void store(void* to, T x) {
  static_cast<Unaligned<T>*>(to)->value = x;
}

template <int... kLane>
FA_INLINE Floats broadcast(float x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Floats{((void)kLane, x)...};
}

FA_INLINE Floats broadcast(float x) { return broadcast(x, EachLane{}); }

template <int... kLane>
FA_INLINE Integers lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Integers{kLane...};
}

// Sets whole vectors.
FA_INLINE void fill(float* to, int count, float x) {
  for (int i = 0; i < count; i += kLanes) store(to + i, broadcast(x));
}

// a * b + c, fused where the processor can.
FA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if FA_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif FA_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(FA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Keeps the compiler from loading x again for each of its uses.
FA_INLINE Floats in_register(Floats x) {
#if FA_LANES > 4
  asm("" : "+v"(x));
#endif
  return x;
}

// Forces x to be computed here. GCC may otherwise delay a chain of sums, and spill its operands.
FA_INLINE void settle([[maybe_unused]] Floats& x) {
#if FA_LANES > 4
  asm volatile("" : "+v"(x));
#elif defined(FA_NEON)
  asm volatile("" : "+w"(x));
#endif
}

// Hides that a pointer stays the same in a loop, or GCC hoists the loads through it and spills
// them.
template <class T>
FA_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Gives b if either is NaN.
FA_INLINE Floats maximum(Floats a, Floats b) {
#if FA_LANES == 16
  return _mm512_maskz_max_ps(kAllLanes, a, b);
#elif FA_LANES == 8
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Likewise.
FA_INLINE Floats minimum(Floats a, Floats b) {
#if FA_LANES == 16
  return _mm512_maskz_min_ps(kAllLanes, a, b);
#elif FA_LANES == 8
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

FA_INLINE Floats absolute(Floats x) { return cast<Floats>(cast<Words>(x) & 0x7FFFFFFFU); }

FA_INLINE Integers are_numbers(Floats x) {
  return x == x;  // NOLINT(misc-redundant-expression)
}

// A bit for each lane in which a comparison holds.
FA_INLINE uint32_t bits_where(Integers holds) {
#if FA_LANES == 16
  return _mm512_movepi32_mask(cast<__m512i>(holds));
#elif FA_LANES == 8
  return _mm256_movemask_ps(cast<__m256>(holds));
#else
  const Integers bits = holds & Integers{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Whether there is such a lane.
FA_INLINE bool any(Integers holds) {
#ifdef FA_NEON
  return vmaxvq_u32(cast<uint32x4_t>(holds)) != 0;
#else
  return bits_where(holds) != 0;
#endif
}

// A number as the nearest whole one, and the rest.
struct WholeAndRest {
  Floats whole;  // in the form that `scaled` takes
  Floats rest;

#if FA_LANES == 16
  static FA_INLINE WholeAndRest of(Floats x) {
    const Floats rest = _mm512_maskz_reduce_ps(kAllLanes, x, _MM_FROUND_NO_EXC);
    return {x - rest, rest};
  }

  // y * 2^whole
  FA_INLINE Floats scaled(Floats y) const { return _mm512_maskz_scalef_ps(kAllLanes, y, whole); }
#else
  static FA_INLINE WholeAndRest of(Floats x) {
    // Adding this rounds to a whole number, and leaves that power's exponent field in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Floats bounded = maximum(broadcast(-127), x);
    const Floats rounded = bounded + kRounder;
    return {rounded, bounded - (rounded - kRounder)};
  }

  FA_INLINE Floats scaled(Floats y) const { return y * cast<Floats>(cast<Words>(whole) << 23); }
#endif
};

// exp2 for x < 127, with a relative error under 3e-7: exactly 1 at 0, and 0 from -127 down. NaN
// stays. It interleaves several vectors, to hide the latency of its dependent steps.
template <int kCount>
FA_INLINE void powers_of_two(Floats (&x)[kCount]) {
  constexpr float kLeading = 1.3264727e-3F;
  constexpr float kCoefficients[] = {9.6715129e-3F, 5.5507337e-2F, 2.4022242e-1F, 6.9314698e-1F, 1};
  WholeAndRest parts[kCount];
  FA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    parts[i] = WholeAndRest::of(x[i]);
    x[i] = broadcast(kLeading);
  }
  FA_UNROLL
  for (const float coefficient : kCoefficients) {
    FA_UNROLL
    for (int i = 0; i < kCount; ++i)
      x[i] = multiply_add(x[i], parts[i].rest, broadcast(coefficient));
  }
  FA_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = parts[i].scaled(x[i]);
}

// ln for a positive, normal x, with a relative error under 3e-7: exactly 0 at 1. NaN stays.
FA_INLINE Floats logarithm(Floats x) {
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  const Integers exponent = cast<Integers>(cast<Words>(x) - kRootOfHalf) >> 23;
  const auto fraction = cast<Floats>(cast<Words>(x) - (cast<Words>(exponent) << 23));
  const Floats t = (fraction - 1) / (fraction + 1);
  constexpr float kTerms[] = {2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
  Floats series = broadcast(2.0F / 9);
  for (const float term : kTerms) {
    series = multiply_add(series, t * t, broadcast(term));
  }
  return x > 0 ? __builtin_convertvector(exponent, Floats) * kLn2 + series * t : x;
}

// Picks lanes by number from a followed by b.
template <int... kLane>
FA_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Integers{kLane...});
#endif
}

// Picks a0, a2, b0, b2 from each four lanes of a and b.
FA_INLINE constexpr int even_neighbour(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * kLanes;
}

// Gives each lane the maximum of those that lie a multiple of kStep away.
template <int kStep, int... kLane>
FA_INLINE Floats maxima_across(Floats x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kStep < kLanes) {
    return maxima_across<2 * kStep>(maximum(x, shuffle<(kLane ^ kStep)...>(x, x)), lanes);
  }
  return x;
}

FA_INLINE float largest_lane(Floats x) { return maxima_across<1>(x, EachLane{})[0]; }

// Transposes, recursively: swaps the off-diagonal quarters of each square of side 2 * kSize.
template <int kSize, int... kLane>
FA_INLINE void swap_quarters(Floats* rows, std::integer_sequence<int, kLane...> lanes) {
  FA_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kSize) != 0) continue;
    const Floats a = rows[i];
    const Floats b = rows[i + kSize];
    rows[i] = shuffle<((kLane & kSize) != 0 ? kLanes + kLane - kSize : kLane)...>(a, b);
    rows[i + kSize] = shuffle<((kLane & kSize) != 0 ? kLanes + kLane : kLane + kSize)...>(a, b);
  }
  if constexpr (kSize > 1) swap_quarters<kSize / 2>(rows, lanes);
}

// Transposes a square of kLanes 32-bit words a side.
FA_INLINE void transpose(float* to, ptrdiff_t to_pitch, const float* from, ptrdiff_t from_pitch) {
  Floats rows[kLanes];
  FA_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = load<Floats>(from + i * from_pitch);
  swap_quarters<kLanes / 2>(rows, EachLane{});
  FA_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_pitch, rows[i]);
}

}  // namespace flashattn::cpu::FA_TARGET
