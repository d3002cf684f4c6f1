// The host's side of the mma.sync forward kernel. cuda/routing.h says what the functions do.
#pragma once

#include "cuda/runtime.h"
#include "gpu/obstacle.h"
#include "gpu/schedule.h"
#include "sm80/forward/config.h"

namespace flashattn::sm80 {

struct ForwardParams {
  Attention a;
  cuda::Schedule schedule;  // with a block for every tile
  float scale_log2;
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

// Launches the HalfSumsConfig of `shape`, which is kShape or a later one.
template <int kShape = 0>
void launch_half_sums(const Queue& queue, const ForwardParams& params, int shape);

cuda::Obstacle forward_obstacle(const Attention& a);
uint64_t forward_workspace(const Queue& queue, const Attention& a);
void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan);
void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace);

}  // namespace flashattn::sm80
