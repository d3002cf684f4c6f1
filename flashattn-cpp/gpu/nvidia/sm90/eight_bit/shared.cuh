// The 8-bit kernel's shared memory.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/eight_bit/intervals.cuh"
#include "gpu/nvidia/sm90/eight_bit/products.cuh"
#include "gpu/nvidia/sm90/forward/pipelines.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// What the loader of K tells the consumers about a step. Steps are numbered by their keys.
struct alignas(8) StepNote {
  float key_scale;
  int next;
};

template <class Config>
struct EightBitShared : Pipelines<Config> {
  using Intervals = EarlierIntervals<Config::kHeadSize>;

  union WarpBuffer {
    typename Intervals::Sums sums;
    SharedTile<kWarpRows, Config::kHeadSize> out;
  };

  ValueTile<Config::kHeadSize> v[Config::kStages][Config::kBlockSteps];
  WarpBuffer buffers[Config::kConsumerWarps];
  typename Intervals::Softmaxes softmaxes[Config::kConsumerWarps];
  StepNote steps[Config::kStages][Config::kBlockSteps];  // come with K
  // Each query's scale, which comes with Q. Under a precision, its product with the keys' mean.
  float query_terms[Config::kWarpgroups * kWarpgroupRows];
};

// The queries of a tile. It may have fewer rows than the warpgroups, and then leaves one idle.
FA_DEVICE Range queries_of(const ForwardParams& params, const Job& job) {
  return {job.first_query,
          lesser(job.first_query + params.schedule.tiling.rows, job.sequence.q_len)};
}

// Whether more than the output depends on the size of the scores.
FA_DEVICE bool needs_row_state(const Attention& a) {
  return a.lse.data != nullptr || a.row_max.data != nullptr || a.sinks;
}

// Whether all of the tile's steps are careful. Statistics need the true maximum.
FA_DEVICE bool is_careful(const Attention& a, const Job& job) {
  return job.careful || a.row_max.data != nullptr;
}

}  // namespace flashattn::gpu::nvidia::sm90
