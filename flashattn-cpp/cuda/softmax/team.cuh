// The threads that share a row, and how they agree on its maximum and its sum.
#pragma once

#include <cooperative_groups.h>

#include "cuda/softmax/running.cuh"

namespace flashattn::cuda::online {

inline constexpr int kLargestTeam = 1024;
inline constexpr int kLargestCluster = 8;  // that every card with clusters can run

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
      __syncwarp();
    }
  }

  // Gives each member the whole, and syncs. Another sync has to come before the next call.
  FA_DEVICE void join(Running& running, const Scale& scale) const {
    __shared__ Running of_warp[kLargestTeam / kLanes];
    running.join_lanes(lesser(size, kLanes), scale);
    if (size <= kLanes) return __syncwarp();
    const unsigned warp = threadIdx.x / kLanes;
    const unsigned warps = static_cast<unsigned>(size) / kLanes;
    if (threadIdx.x % kLanes == 0) of_warp[warp] = running;
    __syncthreads();
    running = of_warp[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))];
    running.join_lanes(static_cast<int>(warps), scale);
  }
};

// Where a block receives what each block of its cluster has found. It lives in shared memory, and
// serves once. The whole cluster makes each call.
class Mailbox {
 public:
  // Tells the other blocks that they may send.
  FA_DEVICE void open([[maybe_unused]] int parts) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;\n"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&arrivals_)),
          "r"(parts * static_cast<int>(sizeof(Running)))
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  // Gives each block the whole. This one is `part` of `parts`.
  FA_DEVICE void join(Running& running, [[maybe_unused]] int part, int parts, const Scale& scale) {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (static_cast<int>(threadIdx.x) < parts) {
      asm volatile(
          "{ .reg .b32 place, barrier;\n"
          "mapa.shared::cluster.u32 place, %0, %2;\n"
          "mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [place], {%3, %4}, "
          "[barrier]; }" ::"r"(address(&of_block_[part])),
          "r"(address(&arrivals_)), "r"(threadIdx.x), "f"(running.top), "f"(running.sum)
          : "memory");
    }
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;\n"
        "@!done bra again; }" ::"r"(address(&arrivals_))
        : "memory");
#endif
    running = of_block_[threadIdx.x & (parts - 1)];
    running.join_lanes(parts, scale);
  }

 private:
  FA_DEVICE static uint32_t address(const void* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }

  uint64_t arrivals_;
  Running of_block_[kLargestCluster];
};

// Likewise for blocks of a cooperative grid, through a place for each in global memory. The whole
// grid makes the call, and the next call needs other places.
FA_DEVICE void join_grid(Running& running, int part, int parts, Running* of_block,
                         const Scale& scale) {
  if (threadIdx.x == 0) of_block[part] = running;
  cooperative_groups::this_grid().sync();
  running = Running::empty();
  for (int i = lane_index(); i < parts; i += kLanes) running.join(of_block[i], scale);
  running.join_lanes(kLanes, scale);
}

}  // namespace flashattn::cuda::online
