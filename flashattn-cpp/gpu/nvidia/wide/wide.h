// The host's side of the forward kernels for wide heads. See docs/kernels/wide.md.
#pragma once

#include "gpu/kernels/latent/latent.h"
#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/wide/config.h"

namespace flashattn::gpu::nvidia {

inline constexpr Features kWideFeatures =
    kBasicFeatures + Features{Feature::kPages, Feature::kSoftcap, Feature::kProbs};

// Its jobs come from split-KV, or else from a schedule with a thread block for every tile.
struct WideParams : DecodeParams {
  Schedule schedule;
  bool loads_early = false;  // launch_wide sets it

  FA_INLINE bool is_scheduled() const { return schedule.blocks > 0; }
};

// A step of many rows is shorter than a load from a busy L2 takes.
inline bool loads_early(const Queue& queue, const WideShape& shape) {
  return !shape.has_teams() && shape.shared_bytes(true) <= queue.block_shared_bytes;
}

Obstacle wide_obstacle(const Attention& a);

// Both are for a kernel that takes each tile of one head's queries through all its keys.
uint64_t scheduled_workspace(const Attention& a, int tile_rows);
WideParams start_schedule(const AttentionTask& task, int tile_rows, void* workspace);

template <class Config>
void launch_wide(const Queue& queue, const WideParams& params);

}  // namespace flashattn::gpu::nvidia
