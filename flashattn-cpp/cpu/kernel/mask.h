// Which keys each lane of a panel sees.
#pragma once

#include "common/tree_mask.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

class Mask {
 public:
  // Row i of the panel is q's token `tokens[i]`; they never decrease.
  FA_INLINE void reset(const Sequence& sequence, const TreeMask& tree, const int* tokens,
                       int rows) {
    const Range queries{tokens[0] - sequence.q_start, tokens[rows - 1] + 1 - sequence.q_start};
    tree_ = tree;
    rows_ = rows;
    any_ = tree.keys_of_any(sequence, queries);
    all_ = tree.keys_of_all(sequence, queries);
    for (int lane = 0; lane < kPanelRows; ++lane) begin_[lane] = end_[lane] = 0;
    for (int row = 0; row < rows; ++row) {
      queries_[row] = tokens[row] - sequence.q_start;
      const Range keys = tree.keys_of(sequence, queries_[row]);
      begin_[row] = keys.begin;
      end_[row] = keys.end;
    }
  }

  FA_INLINE const TreeMask& tree() const { return tree_; }

  // The keys that at least one lane sees.
  FA_INLINE Range keys() const { return any_; }

  FA_INLINE bool hides_some(Range keys) const {
    return keys.begin < all_.begin || keys.end > all_.end;
  }

  // Sets the scores of hidden keys to minus infinity.
  template <int kVectors>
  FA_INLINE void apply(Range keys, Lanes* scores) const {
    if (tree_.has_drafts_before(keys.end)) hide_other_branches(keys, scores);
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
  __attribute__((noinline)) void hide_other_branches(Range keys, Lanes* scores) const {
    for (int first = keys.begin; first < keys.end; first += 32) {
      uint32_t lineages[kPanelRows] = {};
      for (int row = 0; row < rows_; ++row) {
        lineages[row] = static_cast<uint32_t>(tree_.lineage(queries_[row], first));
      }
      for (int i = 0; i < lesser(32, keys.end - first); ++i, ++scores) {
        for (ptrdiff_t v = 0; v * kLanes < rows_; ++v) {
          const Words bits = load<Words>(lineages + v * kLanes) & (1U << i);
          scores->vector[v] = bits != 0 ? scores->vector[v] : broadcast(-kInfinity);
        }
      }
    }
  }

  TreeMask tree_;
  int rows_;
  int queries_[kPanelRows];
  int32_t begin_[kPanelRows];
  int32_t end_[kPanelRows];
  Range any_;
  Range all_;
};

}  // namespace flashattn::cpu::FA_TARGET
