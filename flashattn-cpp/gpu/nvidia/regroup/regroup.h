// Attention over lists of single queries, regrouped by block of keys so that tiles are dense.
// docs/sparse.md explains the schedule.
#pragma once

#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

// Whether these kernels take a call, and are faster than a walk over the union of a tile's lists.
bool regroups(const Attention& a);
bool regroups(const Backward& call);

uint64_t regrouped_workspace(const Attention& a);
void plan_regrouped(const Attention& a, flashattn_plan& plan);
// Leaves out ragged sequences with fewer than `least_queries` queries, and does not write probs.
void run_regrouped(const Queue& queue, const Attention& a, int least_queries, Workspace workspace);

void plan_regrouped_backward(const Backward& call, flashattn_plan& plan);
void run_regrouped_backward(const Queue& queue, const Backward& call, Workspace workspace);

}  // namespace flashattn::gpu::nvidia
