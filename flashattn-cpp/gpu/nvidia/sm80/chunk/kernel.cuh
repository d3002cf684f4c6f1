// The mma.sync kernel for chunks. Each file that includes this instantiates launch_chunk.
#pragma once

#include "gpu/nvidia/chunk/epilogue.cuh"
#include "gpu/nvidia/chunk/scores.cuh"
#include "gpu/nvidia/sm80/chunk/chunk.h"
#include "gpu/nvidia/sm80/forward/worker.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// Its rows are queries times the heads of a group.
template <class Config>
struct alignas(kForwardJobBytes) ChunkJob : ChunkTile, KeyWalk {
  using Params = ChunkParams;
  using Scores = Fragment<Config::kBlockKeys>;
  static constexpr bool kDropsQuickly = false;
  static constexpr bool kStridesThroughKeys = false;  // which would spill registers

  // One thread takes the block's next job. Returns false if there is none. Before the first,
  // `rows` is 0: a flag would cost a register.
  FA_DEVICE bool claim(const Params& params) {
    if (!claim_tile(params, rows == 0, *this)) return false;
    const Range own{blocks.begin * Config::kBlockKeys, blocks.end * Config::kBlockKeys};
    const Sight all = sight(params, 0, Config::kTileRows);
    plan<Config::kBlockKeys>(params.a, sequence, batch, key_head,
                             {greater(all.any.begin, own.begin), lesser(all.any.end, own.end)},
                             {greater(all.all.begin, own.begin), lesser(all.all.end, own.end)});
    return true;
  }

  FA_DEVICE bool has_row(int row) const { return uniform(row < rows) != 0; }

  FA_DEVICE Sight sight(const Params& params, int row, int count) const {
    const Range first = keys_of_row<Config::kFeatured>(params, row);
    const Range last = keys_of_row<Config::kFeatured>(params, row + count - 1);
    return {{first.begin, row < rows ? last.end : 0}, {last.begin, first.end}};
  }

  FA_DEVICE Range keys_of(const Params& params, int row) const {
    return keys_of_row<Config::kFeatured>(params, row);
  }

  struct Walk {
    int plain_end;  // see make_chunk_scores
  };

  FA_DEVICE static void begin(Walk& walk, int /*key*/) { walk = {}; }

  FA_DEVICE static int look_ahead(const Params& /*params*/, Walk& /*walk*/, int /*row*/, int key,
                                  int /*end*/) {
    return key + Config::kBlockKeys;
  }

  FA_DEVICE int head_of_keys(const Attention& /*a*/) const { return key_head; }

  template <class Loader>
  FA_DEVICE void load_queries(const Params& params, const Loader& loader) const {
    loader.gather({0, rows}, [&](int row) { return query_row(params, row); });
  }

  FA_DEVICE void make_scores(const Params& params, Scores& scores, int row, int key,
                             Walk& walk) const {
    make_chunk_scores<Config::kType, Config::kSlabs * kWarpRows>(scores, params, *this, row, key,
                                                                 walk.plain_end);
  }

  FA_DEVICE static void drop(const Params& /*params*/, Scores& /*weights*/, int /*row*/,
                             int /*key*/) {}

  template <Units kUnits>
  FA_DEVICE void store(const Params& params, int row, const SoftmaxIn<kUnits>& softmax,
                       Fragment<Config::kValueSize>& out) const {
    if (has_row(row)) store_chunk_rows<Config::kType>(params, *this, row, softmax, out);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    chunk_kernel(const __grid_constant__ ChunkParams params) {
  auto& shared = *dynamic_shared<ForwardShared<Config, ChunkJob<Config>>>();
  if (threadIdx.x == 0) shared.job.rows = 0;
  await_predecessor();
  for (;;) {
    __syncthreads();
    if (!any_thread(thread_index() == 0 && shared.job.claim(params))) return;
    ForwardWorker<Config, ChunkJob<Config>>(params, shared).run();
  }
}

template <class Config>
void launch_chunk(const Queue& queue, const ChunkParams& params) {
  constexpr int kSharedBytes = sizeof(ForwardShared<Config, ChunkJob<Config>>);
  static_assert(kSharedBytes == Config::kShape.shared_bytes());
  launch<chunk_kernel<Config>>(queue, {params.shape.workers, Config::kThreads, kSharedBytes},
                               params);
}

}  // namespace flashattn::gpu::nvidia::sm80
