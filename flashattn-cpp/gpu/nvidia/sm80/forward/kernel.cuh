// The forward kernel. Each file that includes this instantiates launch_forward.
#pragma once

#include "gpu/nvidia/sm80/forward/job.cuh"
#include "gpu/nvidia/sm80/forward/worker.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm80 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<ForwardShared<Config, QueryJob<Config>>*>(memory);
  const int position = static_cast<int>(blockIdx.x);
  await_predecessor();
  if (position >= params.schedule.tiling.count(params.a)) return;
  if (threadIdx.x == 0) shared.job = QueryJob<Config>::at(params, position);
  __syncthreads();
  ForwardWorker<Config, QueryJob<Config>>(params, shared).run();
}

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params) {
  constexpr int kSharedBytes = sizeof(ForwardShared<Config, QueryJob<Config>>);
  static_assert(kSharedBytes == Config::kShape.shared_bytes());
  static_assert(kSharedBytes <= kLeastSharedKib * 1024);
  launch<forward_kernel<Config>>(queue, {params.schedule.blocks, Config::kThreads, kSharedBytes},
                                 params);
}

}  // namespace flashattn::gpu::nvidia::sm80
