// The wide wgmma kernel for latent attention. Each file that includes this instantiates
// launch_latent.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gpu/nvidia/sm90/latent/scorer.cuh"
#include "gpu/nvidia/sm90/latent/summer.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kLatentThreads =
    (LatentShared::kSummerWarps + LatentShared::kScorerWarps) * kLanes;

template <class Config>
__global__ void __launch_bounds__(kLatentThreads, 1)
    latent_kernel(const __grid_constant__ LatentParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<LatentShared*>(memory);
  if (threadIdx.x == 0) shared.init();
  prefetch_parameters(params);
  __syncthreads();
  await_predecessor();

  const int warp = warp_index();
  if (warp < LatentShared::kSummerWarps) {
    // A product of 256 columns needs 154 registers, and the scorer gets the rest.
    cutlass::arch::warpgroup_reg_dealloc<160>();
    Summer<Config>(params, shared, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<184>();
    Scorer<Config>(params, shared, warp - LatentShared::kSummerWarps).run();
  }
}

template <class Config>
void launch_latent(const Queue& queue, const LatentParams& params) {
  static_assert(sizeof(LatentShared) == kLatentSharedBytes);
  launch<latent_kernel<Config>>(
      queue, {params.split.slots * params.split.columns, kLatentThreads, kLatentSharedBytes},
      params);
}

}  // namespace flashattn::gpu::nvidia::sm90
