// The producer-consumer pipelines of jobs, Q, K and V, for forward, chunks and the 8-bit kernel.
#pragma once

#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/tma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Consecutive queries of one head: a warpgroup's 64, or a warp's 16.
struct QueryRange {
  int head;
  int first_query;
};

// A message from the tile scheduler.
struct Message {
  // kPause has consumers finish their tile without waiting for a next one to overlap it with.
  enum Kind : int { kTile, kPause, kStop };

  Kind kind;
  bool careful;     // allows no quick steps: see Consumer
  bool overflowed;  // set by a consumer, to have the tile rerun as careful
};

// With kTile: a tile of queries, and its blocks of keys.
struct Job : Message {
  int batch;
  int head;
  int key_head;
  int first_query;
  QueryRange rows[4];  // with kMixesHeads, replaces head and first_query
  Sequence sequence;
  Range blocks;  // never empty: a tile that sees nothing takes one block, wholly masked
  MapRow kept;   // the blocks that the tile map keeps; else all
  bool starts_plain;
  TableRows tables;  // only in a surveyed call

  FA_DEVICE static CacheHint cache_hint() { return CacheHint::EVICT_NORMAL; }
};

// What the loader of K tells the consumers about a block, in a call with options.
struct BlockNote {
  enum Flag : int {
    kChanged = 1,  // it is not plain
    kHides = 2,    // and needs more than its bias
    kNextIsChanged = 4,
    kNextBlock = 8  // the unit of its number
  };

  int bits;

  FA_DEVICE bool has(Flag flag) const { return (bits & flag) != 0; }
  FA_DEVICE int next_block() const { return bits >> 3; }
};

template <class Config>
FA_DEVICE QueryRange warpgroup_rows(const Job& job, int warpgroup) {
  if (!Config::kMixesHeads) return {job.head, job.first_query + warpgroup * kWarpgroupRows};
  return job.rows[warpgroup];
}

template <class Config>
FA_DEVICE QueryRange warp_rows(const Job& job, int warp) {
  const QueryRange rows = warpgroup_rows<Config>(job, warp / 4);
  return {rows.head, rows.first_query + warp % 4 * kWarpRows};
}

template <class Config, class JobType = Job>
struct Pipelines {
  static constexpr int kJobs = 4;
  using QueryTile = SharedTile<kWarpgroupRows, Config::kKeyRowBytes / 2>;

  QueryTile q[Config::kWarpgroups];
  SharedTile<Config::kBlockKeys, Config::kKeyRowBytes / 2> k[Config::kStages];
  JobType jobs[kJobs];
  BlockNote notes[Config::kStages];  // of the keys in each stage

  Ring<kJobs> job_ring;
  Ring<1> q_ring[Config::kWarpgroups];
  Ring<Config::kStages> k_ring;
  Ring<Config::kStages> v_ring;  // each kernel has its own buffers for values
  Barrier tile_ends;             // a phase for each tile: see schedule_jobs

  FA_DEVICE void init_rings() {
    job_ring.init(Config::kConsumerWarps + Config::kLoaderWarps);
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(Config::kConsumerWarps);
    v_ring.init(Config::kConsumerWarps);
    tile_ends.init(1);
    for (JobType& job : jobs) job.overflowed = false;
    cutlass::arch::fence_barrier_init();
  }

  // A consumer warp releases the n-th block unread.
  FA_DEVICE void skip_block(uint32_t n) {
    k_ring.await(n);
    k_ring.release(n);
    v_ring.await(n);
    v_ring.release(n);
  }

  FA_DEVICE JobType& job(uint32_t n) { return jobs[job_ring.stage(n)]; }

  FA_DEVICE Message::Kind await_job(uint32_t n) {
    job_ring.await(n);
    return static_cast<Message::Kind>(uniform(job(n).kind));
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
