// The kernel that takes any valid call: every type, head size, stride and alignment.
#pragma once

#include "cuda/runtime.h"

namespace flashattn::cuda {

void plan_general(const Queue& queue, const Attention& a, flashattn_plan& plan);

void run_general(const Queue& queue, const Attention& a, Workspace workspace);

}  // namespace flashattn::cuda
