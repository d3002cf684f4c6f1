// Which keys each lane of a panel sees.
#pragma once

#include "common/sequence.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

class Mask {
 public:
  // Row i of the panel is q's token `tokens[i]`; they never decrease.
  FA_INLINE void reset(const Sequence& sequence, const int* tokens, int rows) {
    const Range queries{tokens[0] - sequence.q_start, tokens[rows - 1] + 1 - sequence.q_start};
    any_ = sequence.keys_of_any(queries);
    all_ = sequence.keys_of_all(queries);
    for (int lane = 0; lane < kPanelRows; ++lane) begin_[lane] = end_[lane] = 0;
    for (int row = 0; row < rows; ++row) {
      const Range keys = sequence.keys_of(tokens[row] - sequence.q_start);
      begin_[row] = keys.begin;
      end_[row] = keys.end;
    }
  }

  // The keys that at least one lane sees.
  FA_INLINE Range keys() const { return any_; }

  FA_INLINE bool hides_some(Range keys) const {
    return keys.begin < all_.begin || keys.end > all_.end;
  }

  // Sets the scores of hidden keys to minus infinity.
  template <int kVectors>
  FA_INLINE void apply(Range keys, Lanes* scores) const {
    for (int key = keys.begin; key < keys.end; ++key, ++scores) {
      if (all_.contains(key)) continue;
      FA_UNROLL
      for (ptrdiff_t v = 0; v < kVectors; ++v) {
        const Integers visible = (load<Integers>(begin_ + v * kLanes) <= key) &
                                 (load<Integers>(end_ + v * kLanes) > key);
        scores->vector[v] = visible ? scores->vector[v] : broadcast(-kInfinity);
      }
    }
  }

 private:
  int32_t begin_[kPanelRows];
  int32_t end_[kPanelRows];
  Range any_;
  Range all_;
};

}  // namespace flashattn::cpu::FA_TARGET
