// The prologue and launch of the warp-specialised kernels, whose shared memory is one struct.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Thread 0 calls init(shared) to set up barriers and descriptors, and all call meanwhile(). Both
// overlap the end of the previous kernel.
template <class Shared, class Init, class Meanwhile>
FA_DEVICE Shared& set_up_early(const Init& init, const Meanwhile& meanwhile) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) init(shared);
  meanwhile();
  __syncthreads();
  return shared;
}

// Likewise, and then waits for that kernel.
template <class Shared, class Init, class Meanwhile>
FA_DEVICE Shared& set_up(const Init& init, const Meanwhile& meanwhile) {
  auto& shared = set_up_early<Shared>(init, meanwhile);
  await_predecessor();
  return shared;
}

template <class Shared, class Init>
FA_DEVICE Shared& set_up(const Init& init) {
  return set_up<Shared>(init, [] {});
}

template <auto kKernel, class Shared, class... Args>
void launch_with(const Queue& queue, int blocks, int threads, const Args&... args) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  launch<kKernel>(queue, {blocks, threads, sizeof(Shared)}, args...);
}

}  // namespace flashattn::gpu::nvidia::sm90
