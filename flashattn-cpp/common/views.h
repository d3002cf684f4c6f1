// Validated tensors, as kernels index them.
#pragma once

#include "common/numbers.h"

namespace flashattn {

// A tensor indexed by (batch, token, head, channel). Strides count elements. An axis that is
// absent, as the batch of a ragged tensor is, or that has one element, has stride 0.
struct Rows {
  void* data;
  Type type;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t channel_stride;

  // Where the row's first channel is, in elements from `data`.
  FA_INLINE int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }

  // The row's first channel.
  template <class Element>
  FA_INLINE Element* row(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<Element*>(data) + offset(batch, token, head);
  }
};

// An optional vector in device memory.
template <class T>
struct Strided {
  T* data;
  int64_t stride;

  FA_INLINE explicit operator bool() const { return data != nullptr; }
  FA_INLINE T& operator[](int64_t i) const { return data[i * stride]; }
};

using Ints = Strided<const int32_t>;
using Floats = Strided<const float>;

// An optional matrix in device memory.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  FA_INLINE explicit operator bool() const { return data != nullptr; }
  FA_INLINE T& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

}  // namespace flashattn
