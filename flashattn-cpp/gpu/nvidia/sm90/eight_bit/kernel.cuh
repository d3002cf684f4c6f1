// The 8-bit forward kernel, with the forward kernel's tile scheduler and producers of Q and K. Each
// file that includes this instantiates launch_eightbit.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/consumer.cuh"
#include "gpu/nvidia/sm90/forward/producer.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
FA_DEVICE void load_value_tiles(const EightBitParams& params, EightBitShared<Config>& shared) {
  const Attention& a = params.forward.a;
  for_each_block(shared, [&](const Job& job, int key, uint32_t n) {
    auto& tiles = shared.v[shared.v_ring.stage(n)];
    Barrier& barrier = shared.v_ring.barrier(n);
    const uint8_t* source = params.values.tile(a, job.batch, job.sequence, job.key_head, key);
    shared.v_ring.acquire(n);
    if (!cute::elect_one_sync()) return;
    barrier.arrive_and_expect_tx(sizeof tiles);
    cute::SM90_BULK_COPY_G2S::copy(source, reinterpret_cast<uint64_t*>(&barrier), &tiles,
                                   sizeof tiles);
  });
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    eight_bit_kernel(const __grid_constant__ EightBitParams params) {
  auto& shared = set_up<EightBitShared<Config>>([&](auto& fresh) {
    cute::prefetch_tma_descriptor(&params.forward.q);
    cute::prefetch_tma_descriptor(&params.forward.k);
    fresh.init_rings();
  });

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (threadIdx.x == 0) schedule_jobs(params.forward, shared);
    if (warp == 1) load_keys(params.forward, shared);
    if (warp == 2) load_value_tiles(params, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    EightBitConsumer<Config>(params.forward, shared, warp - 4).run();
  }
}

template <class Config>
void launch_eightbit(const Queue& queue, const EightBitParams& params) {
  launch_with<eight_bit_kernel<Config>, EightBitShared<Config>>(
      queue, params.forward.schedule.blocks, Config::kThreads, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
