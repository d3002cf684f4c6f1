// The host's side of the wgmma backward kernel.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm90/backward/config.h"

namespace flashattn::gpu::nvidia::sm90 {

struct BackwardParams {
  CUtensorMap q, k, v, d_out, bias;
  BackwardWork work;
};

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
