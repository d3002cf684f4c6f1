// The host's side of the mma.sync backward kernel. cuda/routing.h says what the functions do.
#pragma once

#include "cuda/runtime.h"
#include "gpu/backward/work.h"
#include "sm80/backward/config.h"

namespace flashattn::sm80 {

using BackwardParams = cuda::BackwardWork;

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& work);

cuda::Obstacle backward_obstacle(const Backward& call);
void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan);
void run_backward(const Queue& queue, const Backward& call, Workspace workspace);

}  // namespace flashattn::sm80
