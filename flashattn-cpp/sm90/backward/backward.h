// The host's side of the wgmma backward kernel.
#pragma once

#include "cuda/runtime.h"
#include "gpu/backward/work.h"
#include "sm90/backward/config.h"

namespace flashattn::sm90 {

struct BackwardParams {
  CUtensorMap q, k, v, d_out;
  cuda::BackwardWork work;
};

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& params);

cuda::Obstacle backward_obstacle(const Backward& call);

void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan);

void run_backward(const Queue& queue, const Backward& call, Workspace workspace);

}  // namespace flashattn::sm90
