// The host's side of the wgmma forward kernel for wide heads. See docs/kernels/wide.md.
#pragma once

#include "gpu/nvidia/sm90/tensor_map.h"
#include "gpu/nvidia/wide/wide.h"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kWideChannels = 512;
inline constexpr int kWideKeys = 64;  // of a step
inline constexpr int kWideRows = 64;  // of a thread block
// The thread blocks that divide a tile's queries. Each loads a part of the keys for all of them.
inline constexpr int kWideCluster = 2;

struct WideParams : nvidia::WideParams {
  CUtensorMap q, k, v;
  int box_rows;  // of a TMA box of K or V; divides both a step and a page
};

void launch_wide(const Queue& queue, const WideParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
