// The host's side of decoding: attention of few queries over many keys, at the speed of memory.
#pragma once

#include "cuda/decode/config.h"
#include "cuda/obstacle.h"
#include "cuda/runtime.h"

namespace flashattn::cuda {

// A worker's note to the merge: the tile of which it did a part other than the first, if any.
struct Share {
  TileRows rows;
  Parts parts;  // count is 0 if there is none
};

// The results of the parts of cut tiles. A worker can end one such tile and begin another.
struct Partials {
  Share* shares;     // one for each worker
  float* outputs;    // [partial, row, value_size], normalised
  float* log2_sums;  // [partial, row]
  int per_worker;
  int rows;
};

struct DecodeParams {
  Split split;
  Partials partials;
  // Whether scales are read for each token. Otherwise they are read once for each channel.
  bool k_by_token;
  bool v_by_token;
  int block_warps;
  // What only options need comes last, where plain calls do not prefetch it.
  Attention a;
  float* partial_maxima;  // [partial, row]: the largest scores, if they are kept

  // Whether the call needs more than scale, windows and sinks.
  // The parts' log2 sums then count from their largest scores, to which a huge bias would round
  // them.
  FA_INLINE bool keeps_maxima() const {
    return a.row_max.data != nullptr || a.bias.data != nullptr;
  }

  bool has_options() const { return a.is_featured() || a.chunk != 0 || a.row_max.data != nullptr; }
};

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params);

void launch_merge(const Queue& queue, const DecodeParams& params);

// What decoding asks of the tensors, whatever the options.
Obstacle cache_obstacle(const Attention& a);

Obstacle decode_obstacle(const Attention& a);

// Up to this many queries, a sequence is served better by decoding than by tiles of queries.
int most_decoded_queries(const Attention& a);

// These take the sequences with at most `most_queries` queries, and add to the plan.
void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan);
void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace);

}  // namespace flashattn::cuda
