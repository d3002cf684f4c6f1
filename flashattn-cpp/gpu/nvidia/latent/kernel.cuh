// The mma.sync kernel for latent attention. Each file that includes this instantiates
// launch_latent.
#pragma once

#include "gpu/nvidia/latent/worker.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
__global__ void __launch_bounds__(Config::kWarps* kLanes, Config::kBlocksPerMultiprocessor)
    latent_kernel(const __grid_constant__ LatentParams params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<LatentShared<Config>*>(memory);
  prefetch_parameters(params);
  await_predecessor();
  if (warp_index() == 0) shared.search.start(params);
  while (true) {
    if (warp_index() == 0) shared.search.template next<true>(params, shared.job);
    __syncthreads();
    if (shared.job.steps == 0) return;
    LatentWorker<Config>(params, shared).run();
    __syncthreads();
  }
}

template <class Config>
void launch_latent(const Queue& queue, const LatentParams& params) {
  static_assert(sizeof(LatentShared<Config>) <= Config::kSharedBytes);
  static_assert(Config::kSharedBytes <= kLeastSharedKib * 1024);
  launch<latent_kernel<Config>>(
      queue,
      {params.split.slots * params.split.columns, Config::kWarps * kLanes, Config::kSharedBytes},
      params);
}

}  // namespace flashattn::gpu::nvidia
