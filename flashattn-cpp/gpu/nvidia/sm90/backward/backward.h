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

BackwardCut choose_cut(const Queue& queue, const Attention& a);

// Whether the kernel takes the call, and loads its bias by TMA.
bool stages_bias(const Backward& call);

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
