// Keeps a block's gradients of the bias for one tile, until its turn comes to add them to d_bias.
#pragma once

#include "cpu/kernel/panel.h"

namespace flashattn::cpu::FA_TARGET {

class BiasGradient {
 public:
  // `room` has kTileKeys floats for each row of the block.
  BiasGradient(const Backward& b, float* room) : d_bias_(b.d_bias.rows), rows_(room) {}

  FA_INLINE explicit operator bool() const { return d_bias_.data != nullptr; }

  // Takes the gradients of the block's i-th panel.
  __attribute__((noinline)) void keep(int i, const Panel& panel, Range keys, Lanes* gradients) {
    keys_[i] = keys;
    for (int v = 0; v * kLanes < panel.rows; ++v) {
      from_lanes(row_at(i, keys, ptrdiff_t{v} * kLanes), round_up(keys.size(), kLanes), gradients,
                 v);
    }
  }

  // Adds what it has of the i-th panel, and forgets it.
  __attribute__((noinline)) void add(int i, const Panel& panel) {
    const Range keys = keys_[i];
    keys_[i] = {};
    for (int row = 0; row < panel.rows && keys.size() > 0; ++row) {
      const Slice sums = from_element(
          row_of(d_bias_, panel.batch, panel.query_of(row), panel.head[row], keys.end), keys.begin);
      add_row(sums, row_at(i, keys, row));
    }
  }

 private:
  FA_INLINE float* row_at(ptrdiff_t i, Range keys, ptrdiff_t row) const {
    return rows_ + i * kPanelRows * kTileKeys + row * round_up(keys.size(), kLanes);
  }

  static FA_INLINE void add_row(Slice sums, const float* terms) {
    auto* const to = static_cast<float*>(sums.data);
    if (sums.stride == 0) {
      double sum = *to;
      for (int i = 0; i < sums.count; ++i) sum += terms[i];
      *to = static_cast<float>(sum);
      return;
    }
    const int whole = in_vectors(sums);
    for (int i = 0; i < whole; i += kLanes) {
      store(to + i, load<Floats>(to + i) + load<Floats>(terms + i));
    }
    for (int i = whole; i < sums.count; ++i) to[i * sums.stride] += terms[i];
  }

  const Rows& d_bias_;
  float* rows_;
  Range keys_[kMaxBlockRows / kPanelRows] = {};
};

}  // namespace flashattn::cpu::FA_TARGET
