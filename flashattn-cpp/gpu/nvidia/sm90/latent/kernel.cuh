// The wide wgmma kernel for latent attention: one *scorer* warpgroup does Q K^T and the softmax,
// and two *summers* do P V. Each file that includes this instantiates launch_latent.
#pragma once

#include "gpu/nvidia/sm90/latent/scorer.cuh"
#include "gpu/nvidia/sm90/latent/summer.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kLatentThreads =
    (LatentShared::kSummerWarps + LatentShared::kScorerWarps) * kLanes;

template <class Config>
__global__ void __launch_bounds__(kLatentThreads, 1)
    latent_kernel(const __grid_constant__ LatentParams params) {
  auto& shared =
      set_up<LatentShared>([](auto& fresh) { fresh.init(); }, [&] { prefetch_parameters(params); });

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
  launch_with<latent_kernel<Config>, LatentShared>(queue, params.split.slots * params.split.columns,
                                                   kLatentThreads, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
