// What the 8-bit kernel's warps share.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/eight_bit/products.cuh"
#include "gpu/nvidia/sm90/eight_bit/segments.cuh"
#include "gpu/nvidia/sm90/eight_bit/weights.cuh"
#include "gpu/nvidia/sm90/forward/feed.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
struct EightBitShared : Feed<Config> {
  using Segments = EarlierSegments<Config::kHeadSize>;

  union WarpBuffer {
    typename Segments::Sums sums;
    SharedTile<kWarpRows, Config::kHeadSize> out;
  };

  wgmma::ValueSlabs<Config::kBlockKeys, Config::kHeadSize> v[Config::kStages];
  WarpBuffer buffers[Config::kConsumerWarps];
  typename Segments::Softmaxes softmaxes[Config::kConsumerWarps];
};

// The query in a consumer lane's row r. Rows past the last query behave as it does, and are not
// stored.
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
