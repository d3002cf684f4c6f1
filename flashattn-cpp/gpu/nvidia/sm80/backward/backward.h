// The host's side of the mma.sync backward kernel.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm80/backward/config.h"

namespace flashattn::gpu::nvidia::sm80 {

using BackwardParams = BackwardWork;

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& work);

}  // namespace flashattn::gpu::nvidia::sm80
