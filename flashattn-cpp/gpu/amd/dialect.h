// HIP's keywords and built-in variables, which clang lacks without ROCm's headers. The build
// includes this ahead of every .cu file. Grids and blocks have one dimension.
#pragma once

// The emulator of the tests has its own form of the first part.
#if !defined(FLASHATTN_EMULATED)

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))

// (threads) or (threads, the waves that a SIMD must have registers for)
#define __launch_bounds__(...) FA_LAUNCH_BOUNDS(__VA_ARGS__, 1, )
#define FA_LAUNCH_BOUNDS(threads, waves, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))

// clang's own <new> calls these in GPU code, and its stubs for <<<...>>> need the rest.
#include <cstdlib>
extern "C" __device__ void* malloc(size_t bytes);
extern "C" __device__ void free(void* address);
struct dim3 {
  unsigned x, y, z;
};
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, size_t, void*);

namespace flashattn::gpu::amd {

__device__ inline unsigned thread_in_block() { return __builtin_amdgcn_workitem_id_x(); }
__device__ inline unsigned block_in_grid() { return __builtin_amdgcn_workgroup_id_x(); }
__device__ inline unsigned threads_of_block() { return __builtin_amdgcn_workgroup_size_x(); }

// It is the first of the hidden arguments in version 5 of the code object format.
__device__ inline unsigned blocks_of_grid() {
  using Constant = const __attribute__((address_space(4))) unsigned*;
  return *(Constant)__builtin_amdgcn_implicitarg_ptr();
}

// The launch's shared_bytes of LDS.
__device__ inline unsigned char* dynamic_lds() {
  extern __shared__ __attribute__((aligned(16))) unsigned char flashattn_dynamic_lds[];
  return flashattn_dynamic_lds;
}

template <auto kKernel>
const void* kernel_handle() {
  return reinterpret_cast<const void*>(kKernel);
}

}  // namespace flashattn::gpu::amd

#endif

#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __grid_constant__

namespace flashattn::gpu::amd {
struct Coordinate {
  unsigned x;
};
}  // namespace flashattn::gpu::amd

#define threadIdx (::flashattn::gpu::amd::Coordinate{::flashattn::gpu::amd::thread_in_block()})
#define blockIdx (::flashattn::gpu::amd::Coordinate{::flashattn::gpu::amd::block_in_grid()})
#define blockDim (::flashattn::gpu::amd::Coordinate{::flashattn::gpu::amd::threads_of_block()})
#define gridDim (::flashattn::gpu::amd::Coordinate{::flashattn::gpu::amd::blocks_of_grid()})
