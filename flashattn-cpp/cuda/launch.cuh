// Launches kernels so that each may start up while its predecessor on the stream ends.
#pragma once

#include <atomic>

#include "cuda/runtime.h"

namespace flashattn::cuda {

// Every thread of a kernel started by `launch` calls this before it touches global memory.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Brings a kernel's parameters into the constant cache. Otherwise a short kernel spends much of its
// time on missing them one after another.
template <class Parameters>
__device__ __forceinline__ void prefetch_parameters(const Parameters& parameters) {
  uint32_t sum = 0;
#pragma unroll
  for (size_t i = 0; i < sizeof parameters / 4; i += 16)
    sum += reinterpret_cast<const uint32_t*>(&parameters)[i];
  // No thread has this index, but the compiler cannot drop the reads that decide it.
  if ((sum | 1024) == threadIdx.y + blockIdx.y) __nanosleep(0);
}

struct Grid {
  int blocks;
  int threads;
  int shared_bytes = 0;
  int most_shared_bytes = 0;  // of any launch of the kernel, if they differ
  int cluster = 1;            // the blocks in each; more only with kHasClusters
  bool cooperative = false;   // whether all blocks have to run at once; not with clusters
};

// Only code for compute capability 9.0 or later can wait for its predecessor. nvcc lists the
// targets in ascending order.
inline constexpr int kTargets[] = {__CUDA_ARCH_LIST__};
inline constexpr bool kAwaitsPredecessor = kTargets[0] >= 900;
inline constexpr bool kHasClusters = kTargets[0] >= 900;

// Graphs can capture overlapping launches from CUDA 12.3 on.
inline bool launches_overlap() {
  static const bool overlap = [] {
    int version = 0;
    return kAwaitsPredecessor && cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030;
  }();
  return overlap;
}

// The queue's device is current.
template <auto kKernel, class... Args>
void launch(const Queue& queue, Grid grid, const Args&... args) {
  static std::atomic<uint64_t> configured_devices{0};
  const uint64_t device = queue.device < 64 ? uint64_t{1} << queue.device : 0;
  if (grid.shared_bytes > 0 && (configured_devices.load() & device) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               greater(grid.shared_bytes, grid.most_shared_bytes)),
          "reserving shared memory");
    configured_devices |= device;
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      stream_of(queue),  attributes,         0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (grid.cooperative) {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
  } else if (launches_overlap()) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (grid.cluster > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1,
                                                           1};
  }
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

}  // namespace flashattn::cuda
