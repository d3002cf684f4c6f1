// The tile scheduler: distributes a call's query tiles over a persistent grid.
#pragma once

#include "gpu/device/warp.cuh"
#include "gpu/kernels/block_map.h"

namespace flashattn::gpu {

// Block n starts on the tile at position n.
struct Schedule {
  Tiling tiling;
  // Atomic counter of the further tiles claimed. Null for a static schedule, whose rounds go
  // through the blocks in alternate directions: the one with the longest tile gets the shortest
  // next.
  int* claimed;
  int blocks;
  BlockMap map;  // if the call has_tile_map

  FA_INLINE MapRow row_of(const Attention& a, TileId id) const {
    if (map.words == nullptr) return {};
    const int first = a.has_query_lengths() ? tiling.tiles_before[id.batch]
                                            : id.batch * ceil_div(a.q_tokens, tiling.rows);
    return map.row(first + id.index, id.head);
  }

  FA_DEVICE int position_after(int position) const {
    if (claimed != nullptr) return blocks + atomicAdd(claimed, 1);
    return position + 2 * (blocks - position % blocks) - 1;
  }
};

// The host's side of a schedule: a pure function of the call, until `start`.
class SchedulePlan {
 public:
  // `block_keys` is the key tile of a kernel that can walk a BlockMap.
  SchedulePlan(const Attention& a, int tile_rows, int most_blocks, int block_keys = 0);

  uint64_t workspace_bytes() const;

  // Queues the kernel that checks the lengths and sets the schedule up, if one is needed. Sequences
  // with fewer than `least_queries` queries get no tiles.
  Schedule start(const Queue& queue, const Attention& a, void* workspace,
                 int least_queries = 1) const;

 private:
  Schedule schedule_{};
  int block_keys_;
  uint64_t map_bytes_ = 0;
  int sequences_ = 0;
  bool dynamic_ = false;
};

}  // namespace flashattn::gpu
