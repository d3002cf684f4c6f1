// Which keys each lane of a panel sees.
#pragma once

#include "common/sequence.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

class Mask {
 public:
  // Row i of the panel is query `queries[i]`; they ascend. Spare lanes repeat the last row.
  FA_INLINE void reset(const Sequence& sequence, const int* queries, int rows) {
    const Range span{queries[0], queries[rows - 1] + 1};
    any_ = sequence.keys_of_any(span);
    all_ = sequence.keys_of_all(span);
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const int query = queries[lesser(lane, rows - 1)];
      begin_[lane] = query + sequence.band_begin;
      end_[lane] = query + sequence.band_end;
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
