// The kernel's shared memory, and the loading of keys and values into all blocks of a cluster.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/sm90/wide/wide.h"
#include "gpu/nvidia/wide/job.cuh"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kHalfChannels = kWideChannels / 2;
// Of Q. The scorer has no registers for the rest.
inline constexpr int kHeldChannels = 384;

// Keys, or values. Item 2 * step + h is half h of a step's channels. One warpgroup of each block in
// the cluster reads it.
class HalfRing {
 public:
  using Half = SharedTile<kWideKeys, kHalfChannels>;
  static constexpr int kBuffers = 3;

  FA_DEVICE void init() { ring_.init(4 * kWideCluster); }

  // The producer warp waits until all blocks have released the item's buffer.
  FA_DEVICE Barrier& acquire(uint32_t n) {
    ring_.acquire(n + kBuffers);
    return ring_.barrier(n);
  }

  FA_DEVICE void await(uint32_t n) { ring_.await(n); }

  FA_DEVICE void release(uint32_t n) {
    __syncwarp();
#pragma unroll
    for (uint32_t rank = 0; rank < kWideCluster; ++rank) {
      cutlass::arch::ClusterBarrier::arrive(
          reinterpret_cast<uint64_t*>(&ring_.empty[ring_.stage(n)]), rank,
          lane_index() < kArrivalsPerWarp);
    }
    __syncwarp();
  }

 private:
  // A buffer has barriers for each half, since a warpgroup has to see every phase of its own.
  Ring<2 * kBuffers> ring_;
};

struct WideShared {
  HalfRing::Half k[HalfRing::kBuffers];
  HalfRing::Half v[HalfRing::kBuffers];
  SharedTile<kWideRows, kWideChannels - kHeldChannels> q;
  SharedTile<kWideRows, kWideKeys> weights[2];
  // For each quad of lanes: the output's factors before a step, and as one more step after the
  // last.
  Rescale factors[2][kWideRows / 2];
  LatentJob job;
  HalfRing k_ring;
  HalfRing v_ring;
  Ring<2> weight_ring;
  Barrier q_loaded;

  FA_DEVICE void init() {
    k_ring.init();
    v_ring.init();
    weight_ring.init(8, 4);
    q_loaded.init(1);
    cutlass::arch::fence_barrier_init();
  }

  FA_DEVICE int first_key(int step) const {
    return (job.keys.begin / kWideKeys + step) * kWideKeys;
  }
  FA_DEVICE Rescale& own_factors(int step) { return factors[step % 2][thread_index() % 128 / 4]; }
};

// A producer warp's loop. Each block loads its share of a half's panels: as one box each, or if
// paged as one for each lane. A box that no query sees is read out of bounds, which gives zeros.
FA_DEVICE void load_halves(const WideParams& params, WideShared& shared, const Rows& rows,
                           const CUtensorMap& map, HalfRing& ring, HalfRing::Half* buffers) {
  using Half = HalfRing::Half;
  constexpr int kOwnPanels = Half::kPanels / kWideCluster;
  const Pages& pages = params.a.pages;
  const LatentJob& job = shared.job;
  const int head = job.rows.first_head / params.a.group();
#pragma unroll 1
  for (int n = 0; n < 2 * job.steps; ++n) {
    Barrier& full = ring.acquire(n);
    if (cute::elect_one_sync()) full.arrive_and_expect_tx(sizeof(Half));
    __syncwarp();
#pragma unroll 1
    for (int row = lane_index() * params.box_rows; row < kWideKeys;
         row += kLanes * params.box_rows) {
      const int key = shared.first_key(n / 2) + row;
      const bool wanted = !pages || (key < job.keys.end && key + params.box_rows > job.keys.begin);
      const Slot slot =
          wanted ? pages.slot(job.rows.batch, job.k_start + key) : Slot{0, pages.size};
      const Corner at(rows, slot.page, slot.token, head, n % 2 * kHalfChannels);
#pragma unroll 1
      for (int p = cute::block_rank_in_cluster(); p < kOwnPanels * kWideCluster;
           p += kWideCluster) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(
            &map, reinterpret_cast<uint64_t*>(&full), (1 << kWideCluster) - 1,
            static_cast<uint64_t>(CacheHint::EVICT_NORMAL),
            &buffers[n % HalfRing::kBuffers].panels[p][row * Half::kRowBytes],
            at.channel + p * kPanelColumns, at.token, at.head, at.batch);
      }
    }
    __syncwarp();
  }
  // The block has to stay until the others have made their last arrivals at its barriers.
#pragma unroll 1
  for (int n = 0; n < HalfRing::kBuffers; ++n) ring.acquire(2 * job.steps + n);
}

}  // namespace flashattn::gpu::nvidia::sm90
