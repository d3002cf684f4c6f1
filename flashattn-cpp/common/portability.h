// What lets one header serve host code and GPU kernels.
#pragma once

#include <cstdint>

// Forced inlining also keeps a copy compiled for one CPU instruction set from serving another.
#if defined(__CUDACC__)
#define FA_INLINE __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define FA_INLINE inline __attribute__((host, device, always_inline))
#else
#define FA_INLINE inline __attribute__((always_inline))
#endif

namespace flashattn {

template <class T>
FA_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FA_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FA_INLINE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
FA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FA_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

FA_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__)
  // Left to itself, the compiler adds a needless 0 to the high half.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

// Binary search for the last i < count that passes, where all before it pass too; else 0.
template <class Test>
FA_INLINE int last_where(int count, const Test& passes) {
  int last = 0;
  while (count - last > 1) {
    const int middle = (last + count) / 2;
    if (passes(middle)) {
      last = middle;
    } else {
      count = middle;
    }
  }
  return last;
}

template <class To, class From>
FA_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace flashattn
