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

// Where the order matters, one thread takes an element through all of the rows.
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(const __grid_constant__ RowCopy copy, int64_t items) {
  await_predecessor();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < items; i += step) {
    const Copy::Offsets at = copy.row.offsets(i % copy.row.elements);
    const int first = static_cast<int>(i / copy.row.elements);
    const int end = copy.in_order ? copy.count : first + 1;
    for (int row = first; row < end; ++row) {
      copy.row.copy_element({at.to + copy.to_rows[row] * copy.to_step,
                             at.from + copy.from_rows[row] * copy.from_step});
    }
  }
}

int blocks_for(const Queue& queue, int64_t items) {
  return static_cast<int>(
      lesser<int64_t>(ceil_div<int64_t>(items, kThreads), 32 * int64_t{queue.multiprocessors}));
}

}  // namespace

void copy(const Queue& queue, const Copy& copy) {
  const OnDevice device(queue);
  if (copy.is_plain()) {
    return copy_memory(queue, copy.to, copy.from, copy.elements * bytes_of(copy.to_type));
  }
  launch<copy_kernel>(queue, {blocks_for(queue, copy.elements), kThreads}, copy);
}

void copy_rows(const Queue& queue, const RowCopy& copy) {
  const OnDevice device(queue);
  const int64_t items = copy.row.elements * (copy.in_order ? 1 : copy.count);
  launch<copy_rows_kernel>(queue, {blocks_for(queue, items), kThreads}, copy, items);
}

}  // namespace flashattn::gpu
