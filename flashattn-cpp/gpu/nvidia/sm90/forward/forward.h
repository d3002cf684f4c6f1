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
  int piece_rows;  // of the boxes of k and v, which divide both a block and a page
  bool stages_bias;
  bool always_careful;  // because scores may well rise far above those of the first keys
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

Obstacle forward_obstacle(const Attention& a);

uint64_t forward_workspace(const Queue& queue, const Attention& a);

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan);

void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace);

}  // namespace flashattn::gpu::nvidia::sm90
