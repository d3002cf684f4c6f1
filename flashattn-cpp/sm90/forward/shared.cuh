// What the forward kernel's warps share.
#pragma once

#include "sm90/forward/forward.h"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace flashattn::sm90 {

// One entry of a block's agenda: usually a tile of queries, to be taken through blocks of keys.
struct Job {
  // A pause makes consumers finish the tile before it without waiting for another.
  enum Kind : int { kTile, kPause, kStop };

  Kind kind;
  int batch;
  int head;
  int first_query;
  Sequence sequence;
  Range blocks;     // never empty: a tile that sees nothing takes one block, wholly masked
  bool careful;     // whether every block has to update the softmax's reference
  bool overflowed;  // set by a consumer, to have the tile done again carefully
};

template <class Config>
struct ForwardShared {
  static constexpr int kJobs = 4;
  using QueryTile = SharedTile<kWarpgroupRows, Config::kHeadSize>;
  using OutputTile = SharedTile<cuda::kWarpRows, Config::kValueSize>;
  struct NoTile {};

  QueryTile q[Config::kWarpgroups];
  SharedTile<Config::kBlockKeys, Config::kHeadSize> k[Config::kStages];
  SharedTile<Config::kBlockKeys, Config::kValueSize> v[Config::kStages];
  std::conditional_t<Config::kStagedOutput, OutputTile, NoTile> out[Config::kConsumerWarps];
  Job jobs[kJobs];

  Ring<kJobs> job_ring;
  Ring<1> q_ring[Config::kWarpgroups];
  Ring<Config::kStages> k_ring;
  Ring<Config::kStages> v_ring;
  Barrier last_values;  // for a block of values that needs cleaning before consumers see it
  Barrier bias_loaded[Config::kConsumerWarps];

  FA_DEVICE void init() {
    job_ring.init(Config::kConsumerWarps + 2 * Config::kWarpsPerLoad);
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(Config::kConsumerWarps, Config::kWarpsPerLoad);
    v_ring.init(Config::kConsumerWarps, Config::kWarpsPerLoad);
    last_values.init(1);
    if constexpr (Config::kMayStageBias) {
      for (Barrier& barrier : bias_loaded) barrier.init(1);
    }
    for (Job& job : jobs) job.overflowed = false;
    cutlass::arch::fence_barrier_init();
  }

  FA_DEVICE Job& job(uint32_t n) { return jobs[job_ring.stage(n)]; }

  FA_DEVICE Job::Kind await_job(uint32_t n) {
    job_ring.await(n);
    return static_cast<Job::Kind>(cuda::uniform(job(n).kind));
  }

  FA_DEVICE void release_job(uint32_t n) {
    __syncwarp();
    job_ring.release(n);
  }
};

// The blocks that hold `keys`, but at least one.
template <int kBlockKeys>
FA_DEVICE Range blocks_of(Range keys) {
  const int first = keys.begin / kBlockKeys;
  return {first, greater(ceil_div(keys.end, kBlockKeys), first + 1)};
}

}  // namespace flashattn::sm90
