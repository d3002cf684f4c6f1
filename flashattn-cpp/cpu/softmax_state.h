// The scalar state of a row in softmax and merge.
#pragma once

#include <cmath>

#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace flashattn::cpu {

// The sum of e^x over some scaled scores x, as row_sum * e^row_max. In fp64 the product of a score
// and the scale is exact, and the number of pieces costs no accuracy.
struct SoftmaxState {
  double row_max = 0;
  double row_sum = 0;

  static SoftmaxState of_lse(float lse) {
    return lse == -kInfinity ? SoftmaxState{} : SoftmaxState{lse, 1};
  }

  bool is_empty() const { return row_sum == 0; }

  void add(SoftmaxState other) {
    if (other.is_empty()) return;
    if (is_empty()) {
      *this = other;
    } else if (other.row_max > row_max) {
      *this = {other.row_max, other.row_sum + row_sum * std::exp(row_max - other.row_max)};
    } else {
      row_sum += other.row_sum * weight_of(other);
    }
  }

  // The factor that turns the weights of a part of this into probabilities.
  float factor_for(SoftmaxState part) const {
    return part.is_empty() ? 0 : static_cast<float>(weight_of(part) / row_sum);
  }

  // e^(part.row_max - row_max), but 1 if both are infinite.
  double weight_of(SoftmaxState part) const {
    return part.row_max == row_max ? 1 : std::exp(part.row_max - row_max);
  }

  float lse() const {
    return is_empty() ? -kInfinity : static_cast<float>(row_max + std::log(row_sum));
  }
};

// `count` elements of a row, from the one at `column` on.
inline Slice slice_of(Columns tensor, Type type, int64_t row_offset, int64_t column,
                      int64_t count) {
  const int64_t at = (row_offset + column * tensor.stride) * bytes_of(type);
  return {static_cast<char*>(tensor.data) + at, type, tensor.stride, static_cast<int>(count)};
}

}  // namespace flashattn::cpu
