// What every backward kernel is given, and the small kernels that run before and after it.
#pragma once

#include "common/backend.h"
#include "gpu/block_map.h"
#include "gpu/obstacle.h"

namespace flashattn::gpu {

// Counts the turns taken at a sum in its low half, and the turns ended in its high half.
using TurnCounter = unsigned long long;

// A sum in fp32 that several jobs add to; see sums.cuh. Null if no sum has more than one term.
struct SharedSums {
  TurnCounter* counters;
  float* values;
};

// 16 keys have a counter for each half of the columns of dk, and of dv.
inline constexpr int kKeyCounters = 4;

// Kernels cut the work in these sizes.
struct BackwardCut {
  int tile_keys;
  int block_queries;
  int head_size;  // as rounded up; 0 for a kernel that shares no sums and takes any d_out
  int value_size;
  int resident_blocks;
  bool shares_sums = true;  // false for a kernel that has a head size, but sums of its own
};

// A unit is a block of queries in one head.
struct BackwardWork {
  Backward call;  // with rows of d_out that are aligned to 16 bytes, if the cut has a head size
  BackwardTiling tiling;
  int* claimed;  // two counters of jobs, for a kernel of two passes
  // For each unit, its queries' lse in base 2 and then their sums of d_out * out less d_lse. A
  // query that sees nothing, or does not exist, has +inf and 0.
  float* row_terms;
  SharedSums queries;  // a counter and block_queries * head_size values for each unit
  SharedSums keys;     // for dk and then dv, counters and values for every 16 keys of a tile's head
  BlockMap by_block;   // both only for a tuned kernel, if the call keeps only some blocks
  BlockMap by_tile;
  float scale_log2;
  int blocks;  // to launch

  FA_INLINE int64_t unit(int block_in_batch, int head) const {
    return int64_t{block_in_batch} * call.a.q_heads + head;
  }

  // With a map, a job has one head.
  FA_INLINE MapRow blocks_of(const KeyJob& job) const {
    return by_tile.row(call.a, job.first_tile + job.tile, job.heads.begin);
  }

  template <bool kMayHaveMap>
  FA_INLINE KeyJob job_at(int position) const {
    KeyJob job = tiling.locate(call.a, position);
    if (kMayHaveMap && by_tile.words != nullptr) job.blocks = blocks_of(job).span();
    return job;
  }
};

// What the tuned kernels ask of a call, other than of its inputs' layout.
Obstacle backward_obstacle(const Backward& call);

// A pure function of the call, until `start`.
class BackwardPlan {
 public:
  BackwardPlan(const Backward& call, const BackwardCut& cut);

  uint64_t workspace_bytes() const;

  // Queues the kernels that check the lengths, fill in the row terms and d_sinks, and zero the
  // counters and the gradients that no job writes: dq of blocks that see no key, and all three of
  // ragged tokens outside the sequences.
  BackwardWork start(const Queue& queue, Workspace workspace) const;

 private:
  // Gives the work its memory from `base` on, and returns how many bytes that takes.
  uint64_t lay_out(uintptr_t base, BackwardWork& work) const;

  BackwardWork work_{};
  BackwardCut cut_;
};

// `d_out` is the caller's. It is copied to work.call.d_out if that is another tensor.
void launch_preparation(const Queue& queue, const BackwardWork& work, const Rows& d_out,
                        int64_t key_counters);

}  // namespace flashattn::gpu
