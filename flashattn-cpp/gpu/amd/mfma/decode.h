// The host's side of MFMA decoding. gpu/kernels/decode/limits.h says which calls it takes.
#pragma once

#include "common/backend.h"
#include "gpu/kernels/decode/limits.h"

namespace flashattn::gpu::amd {

// These take the sequences with at most `most_queries` queries, and add to the plan.
void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan);
void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace);

}  // namespace flashattn::gpu::amd
