// Split-KV on the host. A worker (a warp in decoding, a block in latent attention) computes a
// "part" of a tile over some of its keys, and a second kernel merges the parts.
#pragma once

#include "common/backend.h"
#include "common/split.h"
#include "gpu/math/epilogue.cuh"

namespace flashattn::gpu {

// Tells the merge the tile, if any, of which a worker computed a part other than the first.
struct MergeNote {
  TileRows rows;
  Parts parts;  // count is 0 if there is none
};

// Partial results. A worker has at most two: the end of one split tile and the start of another.
struct Partials {
  MergeNote* notes;      // one for each worker
  float* outputs;        // [partial, row, value_size], normalised
  SoftmaxState* states;  // [partial, row]
  int per_worker;
  int rows;
};

struct DecodeParams {
  Split split;
  Partials partials;
  // Whether scales are per token rather than per channel.
  bool k_by_token;
  bool v_by_token;
  bool blocks_share_slots;  // so that all warps of a block take the same steps
  int block_warps;
  // Last, so that plain calls need not prefetch the fields that only options use.
  Attention a;
};

// How a kernel's workers take rows and keys.
struct Workers {
  int group;        // the query heads that may share a tile
  int rows;         // of one worker, at most
  int tokens;       // likewise
  int token_parts;  // the columns that divide a tile's tokens
  int step_keys;
  int slack_steps;  // as in Split
  int resident;     // on the whole chip
  int block_warps;  // the workers in a block
};

using DecodeLauncher = void (*)(const Queue&, const DecodeParams&);

// Both take the sequences that have from `least_queries` to `most_queries` queries.
uint64_t split_workspace(const Attention& a, const Workers& workers, int most_queries,
                         int least_queries = 1);
void run_split(const Queue& queue, const Attention& a, const Workers& workers, int most_queries,
               DecodeLauncher launch_workers, void* workspace, int least_queries = 1);

void launch_merge(const Queue& queue, const DecodeParams& params);

}  // namespace flashattn::gpu
