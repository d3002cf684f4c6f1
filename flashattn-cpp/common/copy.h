// A validated copy between two strided tensors on one device.
#pragma once

#include "common/numbers.h"
#include "flashattn.h"

namespace flashattn {

// The types are equal, or both floating-point. There is at least one axis and one element, and
// neighbouring axes that both tensors step through evenly are merged.
struct Copy {
  void* to;
  const void* from;  // null fills a floating-point tensor with zeros
  Type to_type;
  Type from_type;
  int rank;
  int64_t elements;
  int64_t shape[FLASHATTN_MAX_RANK];
  int64_t to_strides[FLASHATTN_MAX_RANK];
  int64_t from_strides[FLASHATTN_MAX_RANK];
  bool adds = false;  // to what `to` holds; both are floating-point

  struct Offsets {
    int64_t to;
    int64_t from;
  };

  // Where the element with the given row-major index lies in each tensor.
  FA_INLINE Offsets offsets(int64_t index) const {
    Offsets at{0, 0};
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t i = index % shape[axis];
      index /= shape[axis];
      at = {at.to + i * to_strides[axis], at.from + i * from_strides[axis]};
    }
    return {at.to + index * to_strides[0], at.from + index * from_strides[0]};
  }

  FA_INLINE void copy_element(Offsets at) const {
    if (from == nullptr) {
      store_float(to, to_type, at.to, 0);
    } else if (adds) {
      store_float(to, to_type, at.to,
                  load_float(to, to_type, at.to) + load_float(from, from_type, at.from));
    } else if (to_type != from_type) {
      store_float(to, to_type, at.to, load_float(from, from_type, at.from));
    } else if (bytes_of(to_type) == 1) {
      static_cast<uint8_t*>(to)[at.to] = static_cast<const uint8_t*>(from)[at.from];
    } else if (bytes_of(to_type) == 2) {
      static_cast<uint16_t*>(to)[at.to] = static_cast<const uint16_t*>(from)[at.from];
    } else {
      static_cast<uint32_t*>(to)[at.to] = static_cast<const uint32_t*>(from)[at.from];
    }
  }

  // Whether a plain copy of bytes does it.
  FA_INLINE bool is_plain() const {
    return from != nullptr && !adds && to_type == from_type && rank == 1 && to_strides[0] == 1 &&
           from_strides[0] == 1;
  }
};

// Copies of listed rows. The lists travel as a kernel's parameters, which hold 4 KiB.
struct RowCopy {
  static constexpr int kMaxRows = 384;

  Copy row;  // from the one tensor's row 0 to the other's
  int64_t to_step;
  int64_t from_step;
  int count;
  bool in_order;  // whether a row that one copy writes is read or written by another
  int32_t to_rows[kMaxRows];
  int32_t from_rows[kMaxRows];
};

}  // namespace flashattn
