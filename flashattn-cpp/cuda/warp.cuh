// What the lanes of a warp do together, and the special-function unit's arithmetic.
#pragma once

#include "common/numbers.h"

#define FA_DEVICE __device__ __forceinline__

namespace flashattn::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// Volatile, so that addresses made from it are not hoisted out of loops to sit in scarce registers.
FA_DEVICE unsigned thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

FA_DEVICE int lane_index() { return static_cast<int>(thread_index() % kLanes); }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
FA_DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

FA_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / kLanes)); }

// Both reduce over each aligned group of kWidth lanes, and give every lane the result.
template <int kWidth>
FA_DEVICE float max_across(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int kWidth>
FA_DEVICE float sum_across(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The largest of the lanes' numbers, none of which is negative.
FA_DEVICE float largest_magnitude(float x) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
}

// The sum over the lanes up to this one.
template <class Number>
FA_DEVICE Number running_sum(Number x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const Number below = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += below;
  }
  return x;
}

// Stores to global memory under a predicate. After a branch that lanes take differently, ptxas may
// doubt that the warp is converged, and then gives up uniform registers in the whole kernel.
FA_DEVICE void store_if(bool condition, float* address, float x) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }"
               :
               : "r"(static_cast<int>(condition)), "l"(address), "f"(x));
}

FA_DEVICE void store_if(bool condition, void* address, uint4 x) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(static_cast<int>(condition)), "l"(address), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w));
}

// Likewise reads an unsigned number that no kernel of this call writes, or else gives 0.
template <class Element>
FA_DEVICE uint32_t load_if(bool condition, const Element* address) {
  uint32_t x = 0;
#define FA_LOAD(type)                                                              \
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc." type " %0, [%2]; }" \
      : "+r"(x)                                                                    \
      : "r"(static_cast<int>(condition)), "l"(address))
  if constexpr (sizeof(Element) == 1) FA_LOAD("u8");
  if constexpr (sizeof(Element) == 2) FA_LOAD("u16");
  if constexpr (sizeof(Element) == 4) FA_LOAD("u32");
#undef FA_LOAD
  return x;
}

FA_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf, it keeps a NaN.
FA_DEVICE float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// What to subtract from scores whose maximum is `top`: -inf less -inf would be NaN.
FA_DEVICE float subtrahend(float top) { return top == -kInfinity ? 0.0F : top; }

}  // namespace flashattn::cuda
