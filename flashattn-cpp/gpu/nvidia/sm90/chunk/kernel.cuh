// The wgmma kernel for chunks. Each file that includes this instantiates launch_chunk.
#pragma once

#include "gpu/nvidia/chunk/epilogue.cuh"
#include "gpu/nvidia/chunk/scores.cuh"
#include "gpu/nvidia/sm90/chunk/producer.cuh"
#include "gpu/nvidia/sm90/forward/consumer.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// What the Consumer's rows are: queries times the heads of a group.
template <class Config>
class PackedRows {
 public:
  using Params = ChunkParams;
  using Shared = ChunkShared<Config>;
  using Scores = Fragment<Config::kBlockKeys>;

  FA_DEVICE PackedRows(const Params& params, Shared& /*shared*/, int warp)
      : params_(params), warp_(warp) {}

  FA_DEVICE Range keys_of(const ChunkJob& job, int row) const {
    return job.keys_of_row<Config::kFeatured>(params_, warp_ / 4 * kWarpgroupRows + row);
  }

  FA_DEVICE int end_block(const ChunkJob& job, int last_key) const {
    const int seen = warp_ / 4 * kWarpgroupRows < job.rows ? last_key : 0;
    return clamped(ceil_div(seen, Config::kBlockKeys), job.blocks.begin + 1, job.blocks.end);
  }

  // The survey is read here while the queries and the first keys load.
  FA_DEVICE void begin_tile(const ChunkJob& job, int first_key) {
    job_ = &job;
    plain_end_ =
        plain_keys_end(params_, job, team_of<kWarpgroupRows>(warp_ * kWarpRows), first_key);
    was_careful_ = true;
  }

  FA_DEVICE static void drop(Scores& /*weights*/, int /*key*/) {}
  FA_DEVICE static int look_ahead(int block, uint32_t /*n*/) { return block + 1; }

  FA_DEVICE bool may_be_quick(int block) const {
    return uniform((block + 1) * Config::kBlockKeys <= plain_end_) != 0;
  }

  FA_DEVICE void note_quick_step() { was_careful_ = false; }

  FA_DEVICE void make_scores(Scores& scores, int key) {
    make_chunk_scores<Config::kType, kWarpgroupRows>(scores, params_, *job_, warp_ * kWarpRows, key,
                                                     plain_end_);
  }

  FA_DEVICE void finish_tile(ChunkJob& job, const SoftmaxIn<Config::kUnits>& softmax,
                             Fragment<Config::kValueSize>& out) const {
    if (uniform(job.rows) <= warp_ * kWarpRows) return;
    const bool overflowed =
        store_chunk_rows<Config::kType>(params_, job, warp_ * kWarpRows, softmax, out);
    if (any_lane(overflowed && !job.careful && !(Config::kFeatured && was_careful_)))
      job.overflowed = true;
  }

 private:
  const Params& params_;
  const int warp_;
  const ChunkJob* job_ = nullptr;
  int plain_end_ = 0;
  bool was_careful_;  // in all of the tile's steps
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    chunk_kernel(const __grid_constant__ ChunkParamsWithMaps params) {
  auto& shared = set_up_early<ChunkShared<Config>>(
      [&](auto& fresh) {
        if (params.box_rows > 0) {
          cute::prefetch_tma_descriptor(&params.k);
          cute::prefetch_tma_descriptor(&params.v);
        }
        prefetch_plan(params.plan);
        fresh.nearly_loaded.init(1);
        fresh.init();
      },
      [&] { prefetch_parameters<ChunkParams>(params); });

  // The consumers share this, since a warp starts its boxes one by one.
  const int warp = warp_index();
  if (warp >= 4)
    prefetch_last_keys<Config>(params, lane_index() * Config::kConsumerWarps + warp - 4);
  await_predecessor();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp == 1) {
      load_chunk_keys(params, shared);
    } else if (warp == 2) {
      load_chunk_values(params, shared);
    } else if (warp == 3) {
      load_packed_queries(params, shared);
    } else if (threadIdx.x == 0) {
      schedule_chunks(params, shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config, PackedRows<Config>>(params, shared, warp - 4).run();
  }
}

template <class Config>
void launch_chunk(const Queue& queue, const ChunkParams& params) {
  launch_with<chunk_kernel<Config>, ChunkShared<Config>>(queue, params.shape.workers,
                                                         Config::kThreads, with_maps(params));
}

}  // namespace flashattn::gpu::nvidia::sm90
