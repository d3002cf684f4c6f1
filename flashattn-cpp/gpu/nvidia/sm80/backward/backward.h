// The host's side of the mma.sync backward kernel. gpu/nvidia/routing.h says what the functions do.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm80/backward/config.h"

namespace flashattn::gpu::nvidia::sm80 {

using BackwardParams = BackwardWork;

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& work);

Obstacle backward_obstacle(const Backward& call);
void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan);
void run_backward(const Queue& queue, const Backward& call, Workspace workspace);

}  // namespace flashattn::gpu::nvidia::sm80
