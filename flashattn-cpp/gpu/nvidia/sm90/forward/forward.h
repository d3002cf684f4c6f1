// The host's side of the wgmma forward kernel.
#pragma once

#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm90/forward/config.h"

namespace flashattn::gpu::nvidia::sm90 {

struct ForwardParams {
  CUtensorMap q, k, v, out, bias;
  Attention a;
  Schedule schedule;
  float scale_log2;
  int box_rows;         // of a TMA box of K or V; divides both a block and a page
  bool always_careful;  // a quick step needs a positive scale, and applies only some options
};

// Whether the kernel takes the call, and loads its bias by TMA.
bool stages_bias(const Attention& a);

// Why TMA cannot address k or v.
Obstacle cache_map_obstacle(const Attention& a);
int box_rows_of(const Attention& a, int block_keys);
CUtensorMap make_cache_map(const Attention& a, const Rows& rows, int channels, int box_rows);

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
