// The backward kernel. Each file that includes this instantiates launch_backward.
#pragma once

#include "gpu/nvidia/sm80/backward/worker.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm80 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    backward_kernel(const __grid_constant__ BackwardParams work) {
  extern __shared__ __align__(128) uint8_t memory[];
  await_predecessor();
  BackwardWorker<Config>(work, *reinterpret_cast<BackwardShared<Config>*>(memory)).run();
}

template <class Config>
void launch_backward(const Queue& queue, const BackwardParams& work) {
  constexpr int kSharedBytes = sizeof(BackwardShared<Config>);
  static_assert(kSharedBytes == Config::kShape.shared_bytes());
  launch<backward_kernel<Config>>(queue, {work.blocks, Config::kThreads, kSharedBytes}, work);
}

}  // namespace flashattn::gpu::nvidia::sm80
