// The agenda, queries and keys that a forward kernel's producers hand to its consumers.
#pragma once

#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/tma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// What a warpgroup takes of a tile: 64 queries in one head.
struct Strip {
  int head;
  int first_query;
};

// One entry of a block's agenda: usually a tile of queries, to be taken through blocks of keys.
struct Job {
  // A pause makes consumers finish the tile before it without waiting for another.
  enum Kind : int { kTile, kPause, kStop };

  Kind kind;
  int batch;
  int head;
  int key_head;
  int first_query;
  Strip strips[4];  // in place of those, where a kernel mixes heads
  Sequence sequence;
  Range blocks;     // never empty: a tile that sees nothing takes one block, wholly masked
  MapRow kept;      // those of them that it takes; without a map, all
  bool careful;     // whether every block has to update the softmax's reference
  bool overflowed;  // set by a consumer, to have the tile done again carefully
};

template <class Config>
FA_DEVICE Strip strip_of(const Job& job, int warpgroup) {
  if (!Config::kMixesHeads) return {job.head, job.first_query + warpgroup * kWarpgroupRows};
  return job.strips[warpgroup];
}

// Likewise a consumer warp's 16 queries.
template <class Config>
FA_DEVICE Strip share_of(const Job& job, int warp) {
  const Strip strip = strip_of<Config>(job, warp / 4);
  return {strip.head, strip.first_query + warp % 4 * kWarpRows};
}

template <class Config>
struct Feed {
  static constexpr int kJobs = 4;
  using QueryTile = SharedTile<kWarpgroupRows, Config::kKeyRowBytes / 2>;

  QueryTile q[Config::kWarpgroups];
  SharedTile<Config::kBlockKeys, Config::kKeyRowBytes / 2> k[Config::kStages];
  Job jobs[kJobs];

  Ring<kJobs> job_ring;
  Ring<1> q_ring[Config::kWarpgroups];
  Ring<Config::kStages> k_ring;
  Ring<Config::kStages> v_ring;  // each kernel has its own buffers for values

  FA_DEVICE void init_feed() {
    job_ring.init(Config::kConsumerWarps + 2 * Config::kWarpsPerLoad);
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(Config::kConsumerWarps, Config::kWarpsPerLoad);
    v_ring.init(Config::kConsumerWarps, Config::kWarpsPerLoad);
    for (Job& job : jobs) job.overflowed = false;
    cutlass::arch::fence_barrier_init();
  }

  // A consumer warp lets the n-th block go by.
  FA_DEVICE void skip_block(uint32_t n) {
    k_ring.await(n);
    k_ring.release(n);
    v_ring.await(n);
    v_ring.release(n);
  }

  FA_DEVICE Job& job(uint32_t n) { return jobs[job_ring.stage(n)]; }

  FA_DEVICE Job::Kind await_job(uint32_t n) {
    job_ring.await(n);
    return static_cast<Job::Kind>(uniform(job(n).kind));
  }

  FA_DEVICE void release_job(uint32_t n) { job_ring.release(n); }
};

// The blocks that hold `keys`, but at least one.
template <int kBlockKeys>
FA_DEVICE Range blocks_of(Range keys) {
  const int first = keys.begin / kBlockKeys;
  return {first, greater(ceil_div(keys.end, kBlockKeys), first + 1)};
}

}  // namespace flashattn::gpu::nvidia::sm90
