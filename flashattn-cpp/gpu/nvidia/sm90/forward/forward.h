// The host's side of the wgmma forward kernel.
#pragma once

#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm90/forward/config.h"

namespace flashattn::gpu::nvidia::sm90 {

struct ForwardParams {
  CUtensorMap q, k, v, out, bias;
  Attention a;
  Schedule schedule;
  float scale_log2;
  int piece_rows;  // of the boxes of k and v, which divide both a block and a page
  bool stages_bias;
  bool always_careful;  // because scores may well rise far above those of the first keys
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
