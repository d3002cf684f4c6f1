// The host's side of the MFMA forward kernel, which takes the calls without a cache_obstacle.
#pragma once

#include "common/backend.h"
#include "gpu/kernels/decode/limits.h"

namespace flashattn::gpu::amd {

uint64_t forward_workspace(const Queue& queue, const Attention& a);
void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan);

// Leaves out ragged sequences with fewer than `least_queries` queries, and does not write probs.
void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace);

}  // namespace flashattn::gpu::amd
