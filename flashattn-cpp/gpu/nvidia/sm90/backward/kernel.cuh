// The backward kernel. Each file that includes this instantiates launch_backward.
#pragma once

#include "gpu/nvidia/sm90/backward/consumer.cuh"
#include "gpu/nvidia/sm90/backward/producer.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = set_up<BackwardShared<Config>>([&](auto& fresh) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.d_out}) {
      cute::prefetch_tma_descriptor(map);
    }
    fresh.init();
  });

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp == 0) load_steps(params, shared);
    if (warp == 1) load_tiles(params, shared);
    if constexpr (Config::kMakesKeys) {
      if (warp == 2) await_turns(params.work, shared);
      if (warp == 3) end_turns(shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    BackwardConsumer<Config>(params.work, shared, warp - 4).run();
  }
}

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& params) {
  launch_with<backward_kernel<Config>, BackwardShared<Config>>(queue, params.work.blocks,
                                                               Config::kThreads, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
