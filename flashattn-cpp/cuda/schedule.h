// Shares a call's query tiles among the blocks of a persistent grid.
#pragma once

#include "common/tiling.h"
#include "cuda/runtime.h"

namespace flashattn::cuda {

// Block n starts on the tile at position n.
struct Schedule {
  Tiling tiling;
  // Counts the tiles claimed beyond those. Null if all cost the same and blocks just take turns.
  int* claimed;
  int blocks;

#if defined(__CUDACC__)
  __device__ int position_after(int position) const {
    return claimed != nullptr ? blocks + atomicAdd(claimed, 1) : position + blocks;
  }
#endif
};

// The host's side of a schedule: a pure function of the call, until `start`.
class SchedulePlan {
 public:
  SchedulePlan(const Attention& a, int tile_rows, int most_blocks);

  uint64_t workspace_bytes() const;

  // Queues the kernel that checks the lengths and sets the schedule up, if one is needed. Ragged
  // sequences with fewer than `least_queries` queries get no tiles.
  Schedule start(const Queue& queue, const Attention& a, Workspace workspace,
                 int least_queries = 1) const;

 private:
  Schedule schedule_{};
  int sequences_ = 0;
  bool dynamic_ = false;
};

}  // namespace flashattn::cuda
