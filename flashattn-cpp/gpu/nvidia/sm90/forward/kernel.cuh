// The forward kernel. Each file that includes this instantiates launch_forward.
#pragma once

#include "gpu/nvidia/sm90/forward/consumer.cuh"
#include "gpu/nvidia/sm90/forward/producer.cuh"
#include "gpu/nvidia/sm90/forward/rows.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = set_up<ForwardShared<Config>>([&](auto& fresh) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out}) {
      cute::prefetch_tma_descriptor(map);
    }
    fresh.init();
  });

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp == 1) {
      load_keys(params, shared);
    } else if (warp == 2) {
      load_values(params, shared);
    } else if (threadIdx.x == 0) {
      schedule_jobs(params, shared,
                    [&](const Job& job, uint32_t n) { load_queries(params, shared, job, n); });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Consumer<Config, QueryRows<Config>>(params, shared, warp - 4).run();
  }
}

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params) {
  launch_with<forward_kernel<Config>, ForwardShared<Config>>(queue, params.schedule.blocks,
                                                             Config::kThreads, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
