#include "tensor.h"

#include <algorithm>
#include <cinttypes>
#include <iterator>
#include <numeric>

#include "common/error.h"

namespace flashattn::torch {
namespace {

// PyTorch's numbers for devices and types are in its files, and so do not change.
constexpr int32_t kTorchCpu = 0;
constexpr int32_t kTorchCuda = 1;

struct Type {
  int32_t torch;
  int16_t code;
  int16_t bits;
};

constexpr Type kTypes[] = {{0, FLASHATTN_TYPE_UINT, 8},   {4, FLASHATTN_TYPE_INT, 64},
                           {5, FLASHATTN_TYPE_FLOAT, 16}, {6, FLASHATTN_TYPE_FLOAT, 32},
                           {11, FLASHATTN_TYPE_BOOL, 8},  {15, FLASHATTN_TYPE_BFLOAT, 16}};

template <class Test>
const Type* find_type(const Test& test) {
  const Type* found = std::find_if(std::begin(kTypes), std::end(kTypes), test);
  return found == std::end(kTypes) ? nullptr : found;
}

}  // namespace

Tensor adopt(const Body& returned) {
  Handle handle = nullptr;
  if (libtorch().new_undefined(&handle) != 0) throw std::bad_alloc();
  handle->impl = returned.impl;  // References to the undefined tensor are not counted.
  return Tensor(handle);
}

std::optional<Body> optional_of(const Tensor& tensor) {
  return tensor ? std::optional<Body>(*tensor) : std::nullopt;
}

std::optional<flashattn_tensor> describe(const Tensor& tensor) {
  const Libtorch& torch = libtorch();
  Handle handle = tensor.get();
  flashattn_tensor view{};
  int32_t torch_type = 0, device_type = 0;
  int64_t rank = 0, bytes = 0, offset = 0;
  int64_t *shape = nullptr, *strides = nullptr;
  if (handle->impl == torch.undefined || torch.data(handle, &view.data) || view.data == nullptr ||
      torch.type(handle, &torch_type) || torch.device_type(handle, &device_type) ||
      torch.device(handle, &view.device_id) || torch.rank(handle, &rank) ||
      torch.shape(handle, &shape) || torch.strides(handle, &strides) ||
      torch.storage_bytes(handle, &bytes) || torch.storage_offset(handle, &offset)) {
    return std::nullopt;
  }
  const Type* type = find_type([&](const Type& it) { return it.torch == torch_type; });
  if (type == nullptr || rank > FLASHATTN_MAX_RANK ||
      (device_type != kTorchCpu && device_type != kTorchCuda)) {
    return std::nullopt;
  }
  view.capacity = std::max<int64_t>(bytes - offset * (type->bits / 8), 0);
  view.device_type = device_type == kTorchCpu ? FLASHATTN_DEVICE_CPU : FLASHATTN_DEVICE_CUDA;
  if (device_type == kTorchCpu) view.device_id = 0;
  view.type_code = type->code;
  view.type_bits = type->bits;
  view.rank = static_cast<int32_t>(rank);
  std::copy_n(shape, rank, view.shape);
  std::copy_n(strides, rank, view.strides);
  return view;
}

Tensor allocate_like(const flashattn_tensor& model) {
  const auto depth = [&](int axis) {
    return model.strides[axis] == 0 ? INT64_MAX : model.strides[axis];
  };
  int order[FLASHATTN_MAX_RANK];
  std::iota(order, order + model.rank, 0);
  std::stable_sort(order, order + model.rank - 1,
                   [&](int a, int b) { return depth(a) > depth(b); });
  int64_t strides[FLASHATTN_MAX_RANK];
  int64_t elements = 1;
  for (int i = model.rank - 1; i >= 0; --i) {
    strides[order[i]] = elements;
    elements *= model.shape[order[i]];
  }

  const Type* type = find_type(
      [&](const Type& it) { return it.code == model.type_code && it.bits == model.type_bits; });
  const bool cpu = model.device_type == FLASHATTN_DEVICE_CPU;
  Handle handle = nullptr;
  if (libtorch().empty_strided(model.rank, model.shape, strides, type->torch,
                               cpu ? kTorchCpu : kTorchCuda, cpu ? -1 : model.device_id, &handle)) {
    fail(FLASHATTN_OUT_OF_MEMORY, "out of memory: PyTorch cannot allocate %" PRId64 " bytes",
         elements * (type->bits / 8));
  }
  return Tensor(handle);
}

int64_t draw_integer(int64_t limit) {
  const flashattn_tensor one{nullptr, 0, FLASHATTN_DEVICE_CPU, 0, FLASHATTN_TYPE_INT, 64, 1,
                             {1},     {}};
  const Tensor drawn = allocate_like(one);
  void* data = nullptr;
  if (libtorch().random_integers(drawn.get(), 0, limit, one.shape, one.rank) ||
      libtorch().data(drawn.get(), &data) || data == nullptr) {
    fail(FLASHATTN_FAILURE, "PyTorch cannot draw a seed for dropout");
  }
  return *static_cast<const int64_t*>(data);
}

}  // namespace flashattn::torch
