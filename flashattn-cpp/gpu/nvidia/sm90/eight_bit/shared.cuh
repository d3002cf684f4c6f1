// The 8-bit kernel's shared memory.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/eight_bit/intervals.cuh"
#include "gpu/nvidia/sm90/eight_bit/products.cuh"
#include "gpu/nvidia/sm90/eight_bit/weights.cuh"
#include "gpu/nvidia/sm90/forward/pipelines.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
struct EightBitShared : Pipelines<Config> {
  using Intervals = EarlierIntervals<Config::kHeadSize>;

  union WarpBuffer {
    typename Intervals::Sums sums;
    SharedTile<kWarpRows, Config::kHeadSize> out;
  };

  wgmma::ValueTiles<Config::kBlockKeys, Config::kHeadSize> v[Config::kStages];
  WarpBuffer buffers[Config::kConsumerWarps];
  typename Intervals::Softmaxes softmaxes[Config::kConsumerWarps];
};

// The query in a lane's row r. Rows past the last query repeat it, and are not stored.
FA_DEVICE int query_of(const Job& job, int warp, int r) {
  return lesser(job.first_query + warp * kWarpRows + fragment_row(r), job.sequence.q_len - 1);
}

FA_DEVICE bool has_query(const Job& job, int warp, int r) {
  return job.first_query + warp * kWarpRows + fragment_row(r) < job.sequence.q_len;
}

// Whether all of the tile's blocks are careful. Statistics need the true maximum.
FA_DEVICE bool is_careful(const Attention& a, const Job& job) {
  return job.careful || a.row_max.data != nullptr;
}

}  // namespace flashattn::gpu::nvidia::sm90
