// The mma.sync forward kernel for wide heads. Each file that includes this instantiates
// launch_wide.
#pragma once

#include "gpu/nvidia/vendor/launch.cuh"
#include "gpu/nvidia/wide/roles.cuh"
#include "gpu/nvidia/wide/team.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    wide_kernel(const __grid_constant__ WideParams params) {
  auto& shared = *dynamic_shared<WideShared<Config>>();
  const int position = static_cast<int>(blockIdx.x);
  const bool is_scheduled = Config::kSlabs > 1 && params.is_scheduled();
  await_predecessor();
  if (is_scheduled) {
    const Tiling& tiling = params.schedule.tiling;
    if (position >= tiling.count(params.a)) return;
    if (threadIdx.x == 0)
      shared.job = scheduled_job<kWideStepKeys>(params, position, 0, tiling.rows);
  } else if (warp_index() == 0) {
    shared.search.start(params);
  }
  do {
    if (!is_scheduled && warp_index() == 0)
      shared.search.template next<true, true>(params, shared.job);
    __syncthreads();
    if (!is_scheduled && shared.job.steps == 0) return;
    if constexpr (Config::kHasTeams) {
      TeamWorker<Config>(params, shared).run();
    } else if (warp_index() < Config::kLoadingWarps) {
      sum_channels(params, shared, warp_index());
    } else {
      score_slab(params, shared, warp_index() - Config::kLoadingWarps);
    }
    __syncthreads();
  } while (!is_scheduled);
}

template <class Config>
void launch_wide(const Queue& queue, const WideParams& params) {
  constexpr int kSharedBytes = Config::kShape.shared_bytes();
  static_assert(sizeof(WideShared<Config>) <= kSharedBytes &&
                kSharedBytes <= kLeastSharedKib * 1024);
  const int blocks =
      params.is_scheduled() ? params.schedule.blocks : params.split.slots * params.split.columns;
  constexpr WideShape kShape = Config::kShape;
  WideParams own = params;
  own.loads_early = loads_early(queue, kShape);
  launch<wide_kernel<Config>>(
      queue, {blocks, Config::kThreads, kShape.shared_bytes(own.loads_early)}, own);
}

}  // namespace flashattn::gpu::nvidia
