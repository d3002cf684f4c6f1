// Strided, converting and adding copies within a GPU.
#include <type_traits>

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

template <Type kType>
struct alignas(4 * bytes_of(kType)) Quad {
  std::conditional_t<kType == Type::kFp32, float, uint16_t> x[4];
};

// The same for a Copy that counts in fours of neighbouring elements.
template <Type kTo, Type kFrom>
__global__ void __launch_bounds__(kThreads) copy_quads_kernel(const __grid_constant__ Copy copy) {
  await_predecessor();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < copy.elements; i += step) {
    const Copy::Offsets at = copy.offsets(i);
    Quad<kTo>& target = static_cast<Quad<kTo>*>(copy.to)[at.to];
    const Quad<kFrom> from = static_cast<const Quad<kFrom>*>(copy.from)[at.from];
    Quad<kTo> to{};
    if (copy.adds) to = target;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float term = load_float(from.x, kFrom, n);
      store_float(to.x, kTo, n, copy.adds ? load_float(to.x, kTo, n) + term : term);
    }
    target = to;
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

// Makes a copy to or from fp32 count in Quads, if its rows and addresses allow.
bool regroup_in_quads(Copy& copy) {
  if (copy.from == nullptr || (copy.to_type != Type::kFp32 && copy.from_type != Type::kFp32))
    return false;
  const int last = copy.rank - 1;
  int64_t counts = copy.shape[last];
  for (int axis = 0; axis < last; ++axis) counts |= copy.to_strides[axis] | copy.from_strides[axis];
  if (counts % 4 != 0 || copy.to_strides[last] != 1 || copy.from_strides[last] != 1 ||
      (reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from)) % 16 != 0) {
    return false;
  }
  for (int axis = 0; axis < last; ++axis) {
    copy.to_strides[axis] /= 4;
    copy.from_strides[axis] /= 4;
  }
  copy.shape[last] /= 4;
  copy.elements /= 4;
  return true;
}

template <Type kOther>
void copy_quads(const Queue& queue, const Copy& copy) {
  const Grid grid{blocks_for(queue, copy.elements), kThreads};
  if (copy.to_type == Type::kFp32)
    return launch<copy_quads_kernel<Type::kFp32, kOther>>(queue, grid, copy);
  launch<copy_quads_kernel<kOther, Type::kFp32>>(queue, grid, copy);
}

}  // namespace

void copy(const Queue& queue, const Copy& copy) {
  const OnDevice device(queue);
  if (copy.is_plain()) {
    return copy_memory(queue, copy.to, copy.from, copy.elements * bytes_of(copy.to_type));
  }
  if (Copy quads = copy; regroup_in_quads(quads)) {
    const Type other = copy.to_type == Type::kFp32 ? copy.from_type : copy.to_type;
    if (other == Type::kFp32) return copy_quads<Type::kFp32>(queue, quads);
    return other == Type::kFp16 ? copy_quads<Type::kFp16>(queue, quads)
                                : copy_quads<Type::kBf16>(queue, quads);
  }
  launch<copy_kernel>(queue, {blocks_for(queue, copy.elements), kThreads}, copy);
}

void copy_rows(const Queue& queue, const RowCopy& copy) {
  const OnDevice device(queue);
  const int64_t items = copy.row.elements * (copy.in_order ? 1 : copy.count);
  launch<copy_rows_kernel>(queue, {blocks_for(queue, items), kThreads}, copy, items);
}

}  // namespace flashattn::gpu
