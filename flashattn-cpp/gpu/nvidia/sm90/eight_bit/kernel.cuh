// The 8-bit forward kernel, with the forward kernel's tile scheduler. Each file that includes this
// instantiates launch_eightbit.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/consumer.cuh"
#include "gpu/nvidia/sm90/eight_bit/producer.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    eight_bit_kernel(const __grid_constant__ EightBitParams params) {
  auto& shared = set_up<EightBitShared<Config>>([&](auto& fresh) {
    cute::prefetch_tma_descriptor(&params.q);
    cute::prefetch_tma_descriptor(&params.k);
    fresh.init_rings();
  });

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (warp == 1) {
      load_scaled_keys(params, shared);
    } else if (warp == 2) {
      load_transposed_values(params, shared);
    } else if (warp == 3) {
      load_scaled_queries(params, shared);
    } else if (threadIdx.x == 0) {
      schedule_jobs(params, shared, [](const Job& /*job*/, uint32_t /*n*/) {});
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    EightBitConsumer<Config>(params, shared, warp - 4).run();
  }
}

template <class Config>
void launch_eightbit(const Queue& queue, const EightBitParams& params) {
  launch_with<eight_bit_kernel<Config>, EightBitShared<Config>>(queue, params.schedule.blocks,
                                                                Config::kThreads, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
