// The wide wgmma kernel for latent attention. Each file that includes this instantiates
// launch_latent.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/launch.cuh"
#include "sm90/latent/scorer.cuh"
#include "sm90/latent/summer.cuh"

namespace flashattn::sm90 {

inline constexpr int kLatentThreads =
    (LatentShared::kSummerWarps + LatentShared::kScorerWarps) * cuda::kLanes;

template <class Config>
__global__ void __launch_bounds__(kLatentThreads, 1)
    latent_kernel(const __grid_constant__ LatentParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<LatentShared*>(memory);
  if (threadIdx.x == 0) shared.init();
  cuda::prefetch_parameters(params);
  __syncthreads();
  cuda::await_predecessor();

  const int warp = cuda::warp_index();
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
  cuda::launch<latent_kernel<Config>>(
      queue, {params.split.slots * params.split.columns, kLatentThreads, kLatentSharedBytes},
      params);
}

}  // namespace flashattn::sm90
