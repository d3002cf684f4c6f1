// Strided and converting copies within a GPU.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/copy.h"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copy copy) {
  await_predecessor();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < copy.elements; i += step) {
    copy.copy_element(copy.offsets(i));
  }
}

}  // namespace

void copy(const Queue& queue, const Copy& copy) {
  const OnDevice device(queue);
  if (copy.is_plain()) {
    return copy_memory(queue, copy.to, copy.from, copy.elements * bytes_of(copy.to_type));
  }
  const auto blocks = lesser<int64_t>(ceil_div<int64_t>(copy.elements, kThreads),
                                      32 * int64_t{queue.multiprocessors});
  launch<copy_kernel>(queue, {static_cast<int>(blocks), kThreads}, copy);
}

}  // namespace flashattn::gpu
