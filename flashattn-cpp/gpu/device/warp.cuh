// The device side of the vendor layer, on which gpu/kernels is written. A warp is what AMD calls a
// wave, and has kLanes lanes: 32 or 64. The build puts one vendor's folder on the include path, and
// docs/architecture.md lists what its vendor/ defines.
#pragma once

#include "vendor/arithmetic.cuh"
#include "vendor/wave.cuh"

namespace flashattn::gpu {

FA_DEVICE int lane_index() { return static_cast<int>(thread_index() % kLanes); }

FA_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / kLanes)); }

// Both reduce over each aligned group of kWidth lanes, and give every lane the result.
template <int kWidth>
FA_DEVICE float max_across(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x = fmaxf(x, shuffle_xor(x, step));
  return x;
}

template <int kWidth>
FA_DEVICE float sum_across(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x += shuffle_xor(x, step);
  return x;
}

// The largest of the lanes' numbers, none of which is negative.
FA_DEVICE float largest_magnitude(float x) {
  return bit_cast<float>(max_of_lanes(bit_cast<uint32_t>(x)));
}

// Inclusive prefix sum over the lanes.
template <class Number>
FA_DEVICE Number prefix_sum(Number x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const Number below = shuffle_up(x, step);
    if (lane_index() >= step) x += below;
  }
  return x;
}

template <Type kType>
FA_DEVICE float unpack(uint16_t bits) {
  return kType == Type::kBf16 ? from_bf16(bits) : unpack_fp16(bits);
}

// What to subtract from a row's scores: row_max, or 0 if it is -inf, which would give NaN.
FA_DEVICE float subtrahend(float row_max) { return row_max == -kInfinity ? 0.0F : row_max; }

}  // namespace flashattn::gpu
