// The host's side of decoding: attention of few queries over many keys, at the speed of memory.
#pragma once

#include "cuda/decode/config.h"
#include "cuda/decode/split_call.h"
#include "cuda/obstacle.h"

namespace flashattn::cuda {

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params);

// What decoding asks of the tensors, whatever the options.
Obstacle cache_obstacle(const Attention& a);

Obstacle decode_obstacle(const Attention& a);

// Up to this many queries, a sequence is served better by decoding than by tiles of queries.
int most_decoded_queries(const Attention& a);

// These take the sequences with at most `most_queries` queries, and add to the plan.
void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan);
void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace);

}  // namespace flashattn::cuda
