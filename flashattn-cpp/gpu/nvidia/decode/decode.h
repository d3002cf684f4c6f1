// The host's side of decoding: attention of few queries over many keys, at the speed of memory.
#pragma once

#include "gpu/kernels/decode/split_call.h"
#include "gpu/nvidia/decode/config.h"

namespace flashattn::gpu::nvidia {

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params);

// These take the sequences with at most `most_queries` queries, and add to the plan.
void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan);
void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace);

}  // namespace flashattn::gpu::nvidia
