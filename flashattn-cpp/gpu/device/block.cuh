// What the warps of a block do together.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Returns the sum of x over the threads up to this one, and sets `total` to that over all.
template <int kThreads, class Number>
FA_DEVICE Number block_running_sum(Number x, Number& total) {
  // Aligned, or vector loads of it take in a neighbour, which racecheck reports.
  alignas(16) __shared__ Number warp_sums[kThreads / kLanes];
  x = running_sum(x);
  const int warp = warp_index();
  __syncthreads();
  if (lane_index() == kLanes - 1) warp_sums[warp] = x;
  __syncthreads();
  total = 0;
  for (int w = 0; w < kThreads / kLanes; ++w) {
    if (w == warp) x += total;
    total += warp_sums[w];
  }
  return x;
}

}  // namespace flashattn::gpu
