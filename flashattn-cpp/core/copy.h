// Copies between tensors, within a device or between it and another.
#pragma once

#include "core/stream.h"
#include "core/tensor.h"

namespace flashattn {

void copy_tensor(flashattn_stream& stream, const flashattn_tensor* to,
                 const flashattn_tensor* from);

void add_tensor(const flashattn_stream& stream, const flashattn_tensor* to,
                const flashattn_tensor* from);

// A tensor, and indices on its first axis.
struct ListedRows {
  const flashattn_tensor* tensor;
  const int32_t* rows;
};

void copy_rows(const flashattn_stream& stream, ListedRows to, ListedRows from, int count);

// Queues the filling with zeros of a floating-point output that is not empty.
void clear_tensor(const flashattn_stream& stream, const Tensor& t);

}  // namespace flashattn
