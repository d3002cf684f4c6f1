// The forward kernel. Each file that includes this instantiates launch_forward.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gpu/nvidia/sm90/forward/consumer.cuh"
#include "gpu/nvidia/sm90/forward/widening.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<ForwardShared<Config>*>(memory);
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out}) {
      if (!Config::kWidens || map == &params.q || map == &params.out)
        cute::prefetch_tma_descriptor(map);
    }
    shared.init();
  }
  __syncthreads();
  await_predecessor();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (threadIdx.x == 0) schedule_jobs(params, shared);
    if constexpr (!Config::kWidens) {
      if (warp == 1) load_keys(params, shared);
      if (warp == 2) load_values(params, shared);
    }
  } else if (Config::kWidens && warp >= 4 + Config::kConsumerWarps) {
    if constexpr (Config::kWidens) {
      cutlass::arch::warpgroup_reg_dealloc<Config::kWidenerRegisters>();
      widen_cache(params.a, shared, warp % 4);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config>(params, shared, warp - 4).run();
  }
}

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params) {
  constexpr int kSharedBytes = sizeof(ForwardShared<Config>);
  static_assert(kSharedBytes <= 227 * 1024);
  launch<forward_kernel<Config>>(queue, {params.schedule.blocks, Config::kThreads, kSharedBytes},
                                 params);
}

}  // namespace flashattn::gpu::nvidia::sm90
