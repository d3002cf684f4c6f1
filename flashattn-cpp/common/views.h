// Validated tensors, as kernels index them.
#pragma once

#include "common/numbers.h"

namespace flashattn {

// The half-open range [begin, end); empty if end <= begin.
struct Range {
  int begin;
  int end;

  FA_INLINE bool contains(int i) const { return begin <= i && i < end; }
  FA_INLINE int size() const { return greater(end - begin, 0); }
  // The n-th number from 0 on that is outside the range.
  FA_INLINE int nth_outside(int n) const { return n < begin ? n : n + size(); }
};

FA_INLINE Range overlap(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// The least range that holds both.
FA_INLINE Range hull_of(Range a, Range b) {
  if (a.size() == 0) return b.size() == 0 ? Range{0, 0} : b;
  return b.size() == 0 ? a : Range{lesser(a.begin, b.begin), greater(a.end, b.end)};
}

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
