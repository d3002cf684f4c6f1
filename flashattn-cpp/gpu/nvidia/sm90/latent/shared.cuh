// The wide kernel's shared memory. One ring carries all *items*: a job's Q, then each step's keys.
#pragma once

#include "gpu/nvidia/latent/slab.cuh"
#include "gpu/nvidia/sm90/latent/latent.h"
#include "gpu/nvidia/sm90/pipeline.cuh"
#include "gpu/nvidia/sm90/shared_tile.cuh"

namespace flashattn::gpu::nvidia::sm90 {

struct LatentShared {
  static constexpr int kStages = 3;
  static constexpr int kScorerWarps = 4;
  static constexpr int kSummerWarps = 8;
  // A job has two items or more, and the loading looks four items ahead.
  static constexpr int kJobsAhead = 2;
  // The summers are at most two jobs behind the scorer, so no job is overwritten while in use.
  static constexpr int kJobs = 8;

  using Tile = SharedTile<kLatentKeys, kLatentChannels + kRotaryChannels>;
  using Panel = SharedTile<kWarpgroupRows, kPanelColumns>;

  Tile tiles[kStages];
  Panel rotary_queries;  // for which the scorer has no registers left
  bool missing[kStages][kLatentKeys];
  // For each quad of lanes: the output's factors before a step, and after a job's last.
  Rescale before_step[kStages][kWarpgroupRows / 2];
  Rescale after_job[2][kWarpgroupRows / 2];
  LatentJob jobs[kJobs];
  JobSearch search;
  Barrier published[kJobs];
  // The summers fill a stage, the scorer releases it, and the summers do its P V and refill it.
  Ring<kStages> ring;

  FA_DEVICE void init() {
    ring.init(kScorerWarps, kSummerWarps);
    for (Barrier& barrier : published) barrier.init(1);
  }

  FA_DEVICE Tile& tile(uint32_t item) { return tiles[ring.stage(item)]; }

  FA_DEVICE auto& latent(uint32_t item) {
    return reinterpret_cast<SharedTile<kLatentKeys, kLatentChannels>&>(tile(item));
  }

  FA_DEVICE Panel& rotary(uint32_t item) {
    return reinterpret_cast<Panel&>(tile(item).panels[kLatentChannels / kPanelColumns]);
  }

  // A step's weights take the place of its rotary channels.
  FA_DEVICE Panel& weights(uint32_t item) { return rotary(item); }

  FA_DEVICE LatentJob& job(uint32_t n) { return jobs[n % kJobs]; }

  FA_DEVICE const LatentJob& await_job(uint32_t n) {
    await_phase(published[n % kJobs], n / kJobs % 2);
    return job(n);
  }
};

// A lane's place in before_step and after_job.
FA_DEVICE unsigned quad_index() { return thread_index() % 128 / 4; }

}  // namespace flashattn::gpu::nvidia::sm90
