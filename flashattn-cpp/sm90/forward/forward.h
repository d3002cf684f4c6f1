// The host's side of the wgmma forward kernel.
#pragma once

#include "cuda/runtime.h"
#include "gpu/obstacle.h"
#include "gpu/schedule.h"
#include "sm90/forward/config.h"

namespace flashattn::sm90 {

struct ForwardParams {
  CUtensorMap q, k, v, out, bias;
  Attention a;
  cuda::Schedule schedule;
  float scale_log2;
  int piece_rows;  // of the boxes of k and v, which divide both a block and a page
  bool stages_bias;
  bool always_careful;  // because scores may well rise far above those of the first keys
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

cuda::Obstacle forward_obstacle(const Attention& a);

uint64_t forward_workspace(const Queue& queue, const Attention& a);

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan);

void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace);

}  // namespace flashattn::sm90
