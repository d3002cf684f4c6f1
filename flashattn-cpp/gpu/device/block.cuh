// Block-wide scan.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Inclusive prefix sum over the block's threads. `total` becomes the sum over all.
template <int kThreads, class Number>
FA_DEVICE Number block_prefix_sum(Number x, Number& total) {
  // Aligned, so that vector loads touch no neighbouring variable, which racecheck would report.
  alignas(16) __shared__ Number warp_sums[kThreads / kLanes];
  x = prefix_sum(x);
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
