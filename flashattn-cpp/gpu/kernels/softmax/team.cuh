// A "team" is the threads of a block that work on one row. These functions merge their states.
#pragma once

#include "gpu/math/softmax_state.cuh"
#include "vendor/cluster.cuh"

namespace flashattn::gpu::online {

inline constexpr int kLargestTeam = 1024;

// Adjacent threads, a power of two of them. The whole block makes each call.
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

  // All-reduces `state`, and syncs. Another sync must come before the next call.
  FA_DEVICE void merge(SoftmaxState& state, const Scale& scale) const {
    __shared__ SoftmaxState of_warp[kLargestTeam / kLanes];
    state.merge_lanes(lesser(size, kLanes), scale);
    if (size <= kLanes) return sync_warp();
    const unsigned warp = threadIdx.x / kLanes;
    const unsigned warps = static_cast<unsigned>(size) / kLanes;
    if (threadIdx.x % kLanes == 0) of_warp[warp] = state;
    __syncthreads();
    state = of_warp[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))];
    state.merge_lanes(static_cast<int>(warps), scale);
  }
};

// All-reduces `state` over a cluster, in which this block is `part` of `parts`.
FA_DEVICE void merge_cluster(SoftmaxState& state, int part, int parts,
                             Mailbox<SoftmaxState>& mailbox, const Scale& scale) {
  state = mailbox.exchange(state, part, parts);
  state.merge_lanes(parts, scale);
}

// Likewise in a cooperative grid, through `of_block` in global memory. The whole grid makes the
// call, and the next call needs another buffer.
FA_DEVICE void merge_grid(SoftmaxState& state, int part, int parts, SoftmaxState* of_block,
                          const Scale& scale) {
  if (threadIdx.x == 0) of_block[part] = state;
  sync_grid();
  state = SoftmaxState::empty();
  for (int i = lane_index(); i < parts; i += kLanes) state.merge(of_block[i], scale);
  state.merge_lanes(kLanes, scale);
}

}  // namespace flashattn::gpu::online
