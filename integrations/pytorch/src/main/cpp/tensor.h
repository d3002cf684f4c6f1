// PyTorch's tensors, and their descriptions for flashattn.
#pragma once

#include <memory>
#include <optional>

#include "flashattn.h"
#include "libtorch.h"

namespace flashattn::torch {

struct Release {
  void operator()(Handle handle) const { libtorch().delete_tensor(handle); }
};

// Owns a reference. An absent tensor is null.
using Tensor = std::unique_ptr<Body, Release>;

// Takes over the reference that one of PyTorch's C++ functions returned.
Tensor adopt(const Body& returned);

// Borrows the tensor, as an argument of such a function.
std::optional<Body> optional_of(const Tensor& tensor);

// With PyTorch's axes. There is none unless the tensor is strided memory on the CPU or a CUDA
// device, of a type that attention takes.
std::optional<flashattn_tensor> describe(const Tensor& tensor);

// Allocates a tensor of this device, type and shape, with no gaps and the last axis innermost. The
// other axes are nested as their strides are, or in order where those are 0.
Tensor allocate_like(const flashattn_tensor& model);

// From 0 to under `limit`, by PyTorch's generator for the CPU.
int64_t draw_integer(int64_t limit);

}  // namespace flashattn::torch
