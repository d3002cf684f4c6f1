// The threads that share a row, and how they agree on its maximum and its sum.
#pragma once

#include "gpu/math/softmax_state.cuh"
#include "vendor/cluster.cuh"

namespace flashattn::gpu::online {

inline constexpr int kLargestTeam = 1024;

// Some neighbouring threads of a block, a power of two of them. The whole block makes each call.
struct Team {
  int size;
  int member;

  FA_DEVICE explicit Team(int size)
      : size(size), member(static_cast<int>(threadIdx.x) & (size - 1)) {}

  FA_DEVICE void sync() const {
    if (size > kLanes) {
      __syncthreads();
    } else {
      sync_warp();
    }
  }

  // Gives each member the whole, and syncs. Another sync has to come before the next call.
  FA_DEVICE void merge(SoftmaxState& running, const Scale& scale) const {
    __shared__ SoftmaxState of_warp[kLargestTeam / kLanes];
    running.merge_lanes(lesser(size, kLanes), scale);
    if (size <= kLanes) return sync_warp();
    const unsigned warp = threadIdx.x / kLanes;
    const unsigned warps = static_cast<unsigned>(size) / kLanes;
    if (threadIdx.x % kLanes == 0) of_warp[warp] = running;
    __syncthreads();
    running = of_warp[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))];
    running.merge_lanes(static_cast<int>(warps), scale);
  }
};

// Gives each block of a cluster the whole. This one is `part` of `parts`.
FA_DEVICE void merge_cluster(SoftmaxState& running, int part, int parts,
                             Mailbox<SoftmaxState>& mailbox, const Scale& scale) {
  running = mailbox.exchange(running, part, parts);
  running.merge_lanes(parts, scale);
}

// Likewise for blocks of a cooperative grid, through a place for each in global memory. The whole
// grid makes the call, and the next call needs other places.
FA_DEVICE void merge_grid(SoftmaxState& running, int part, int parts, SoftmaxState* of_block,
                          const Scale& scale) {
  if (threadIdx.x == 0) of_block[part] = running;
  sync_grid();
  running = SoftmaxState::empty();
  for (int i = lane_index(); i < parts; i += kLanes) running.merge(of_block[i], scale);
  running.merge_lanes(kLanes, scale);
}

}  // namespace flashattn::gpu::online
