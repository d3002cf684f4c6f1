// The types and functions of CUDA's and HIP's headers that the shared kernels use.
#pragma once

#include "gpu/amd/builtins.h"

namespace flashattn::gpu {

namespace builtin = amd::builtin;

struct __attribute__((aligned(8), may_alias)) uint2 {
  uint32_t x, y;
};

struct __attribute__((aligned(16), may_alias)) uint4 {
  uint32_t x, y, z, w;
};

struct __attribute__((aligned(16), may_alias)) float4 {
  float x, y, z, w;
};

FA_DEVICE void __syncthreads() { builtin::block_barrier(); }

template <class Number>
FA_DEVICE Number atomicAdd(Number* address, Number x) {
  return __scoped_atomic_fetch_add(address, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

template <class Number>
FA_DEVICE Number atomicOr(Number* address, Number x) {
  return __scoped_atomic_fetch_or(address, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

template <class Number>
FA_DEVICE Number atomicMax(Number* address, Number x) {
  return __scoped_atomic_fetch_max(address, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// The compiler expands all of these in place, with no device library.
FA_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
FA_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
FA_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
FA_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FA_DEVICE float copysignf(float size, float sign) { return __builtin_copysignf(size, sign); }
FA_DEVICE float expf(float x) { return __builtin_expf(x); }
FA_DEVICE float exp2f(float x) { return __builtin_exp2f(x); }
FA_DEVICE float logf(float x) { return __builtin_logf(x); }

// Near 0, where the quotient would cancel, it takes Taylor's series.
FA_DEVICE float tanhf(float x) {
  constexpr float kTwoLog2E = 2.8853900817779268F;
  const float far = 1 - 2 * builtin::reciprocal(builtin::exp2(kTwoLog2E * fabsf(x)) + 1);
  const float square = x * x;
  float series = 21844.0F / 6081075;
  series = fmaf(series, square, -1382.0F / 155925);
  series = fmaf(series, square, 62.0F / 2835);
  series = fmaf(series, square, -17.0F / 315);
  series = fmaf(series, square, 2.0F / 15);
  series = fmaf(series, square, -1.0F / 3);
  return fabsf(x) < 0.5F ? fmaf(x * square, series, x) : copysignf(far, x);
}

}  // namespace flashattn::gpu
