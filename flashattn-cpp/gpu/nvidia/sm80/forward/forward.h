// The host's side of the mma.sync forward kernel.
#pragma once

#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm80/forward/config.h"

namespace flashattn::gpu::nvidia::sm80 {

struct ForwardParams {
  Attention a;
  Schedule schedule;  // with a block for every tile
  float scale_log2;
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

// Launches the HalfSumsConfig of `shape`, which is kShape or a later one.
template <int kShape = 0>
void launch_half_sums(const Queue& queue, const ForwardParams& params, int shape);

}  // namespace flashattn::gpu::nvidia::sm80
