// The kernels that take any valid call: every type, head size, stride and alignment.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void plan_general(const Queue& queue, const Attention& a, flashattn_plan& plan);

void run_general(const Queue& queue, const Attention& a, Workspace workspace);

// After any forward kernel has written lse. probs is not empty. Each vendor defines this, with
// general/probs.cuh.
void write_probs(const Queue& queue, const Attention& a);

void plan_general_backward(const Queue& queue, const Backward& call, flashattn_plan& plan);

void run_general_backward(const Queue& queue, const Backward& call, Workspace workspace);

}  // namespace flashattn::gpu
