// Which keys each lane of a panel sees.
#pragma once

#include "common/tree_mask.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

class Mask {
 public:
  // Row i of the panel is q's token `tokens[i]`, in `heads[i]`. Tokens never decrease.
  FA_INLINE void reset(const Block& block, const TreeMask& tree, const int* tokens,
                       const int* heads, int rows) {
    const Sequence& sequence = block.sequence;
    const Range queries{tokens[0] - sequence.q_start, tokens[rows - 1] + 1 - sequence.q_start};
    tree_ = tree;
    rows_ = rows;
    runs_ = 1;
    inexact_ = 0;
    has_tables_ = block.tables != nullptr;
    any_ = tree.keys_of_any(sequence, queries);
    all_ = tree.keys_of_all(sequence, queries);
    runs_of_lanes_[0] = {};
    for (int row = 0; row < rows; ++row) {
      queries_[row] = tokens[row] - sequence.q_start;
      runs_of_lanes_[0].set(row, tree.keys_of(sequence, queries_[row]));
    }
    if (has_tables_) narrow(block, heads);
  }

  FA_INLINE const TreeMask& tree() const { return tree_; }

  // The keys that at least one lane sees lie in here.
  FA_INLINE Range keys() const { return any_; }

  // Likewise among some keys.
  FA_INLINE Range keys_among(Range keys) const {
    keys = overlap(any_, keys);
    return keys.size() > 0 && has_tables_ && hides_some(keys) ? hull_among(keys) : keys;
  }

  FA_INLINE bool hides_some(Range keys) const {
    return keys.begin < all_.begin || keys.end > all_.end;
  }

  // Whether the tables have to be read, for some row or for this one.
  FA_INLINE bool needs_terms() const { return inexact_ != 0; }
  FA_INLINE bool needs_terms(int row) const { return (inexact_ >> row & 1) != 0; }

  // Each row has this many runs, of which some may be empty.
  FA_INLINE int runs() const { return runs_; }
  FA_INLINE Range run(int row, int i) const { return runs_of_lanes_[i].of(row); }

  // Sets the scores of hidden keys to minus infinity.
  template <int kVectors>
  FA_INLINE void apply(Range keys, Lanes* scores) const {
    if (tree_.has_drafts_before(keys.end)) hide_other_branches(keys, scores);
    if (runs_ > 1) return hide_gaps(keys, scores);
    for (int key = keys.begin; key < keys.end; ++key, ++scores) {
      if (all_.contains(key)) continue;
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scores->vector[v] =
            runs_of_lanes_[0].contain(v, key) ? scores->vector[v] : broadcast(-kInfinity);
      }
    }
  }

 private:
  // A run for each lane.
  struct Runs {
    int32_t begin[kPanelRows];
    int32_t end[kPanelRows];

    FA_INLINE Range of(int row) const { return {begin[row], end[row]}; }

    FA_INLINE void set(int row, Range keys) {
      begin[row] = keys.begin;
      end[row] = keys.end;
    }

    FA_INLINE Integers begins(ptrdiff_t v) const { return load<Integers>(begin + v * kLanes); }
    FA_INLINE Integers ends(ptrdiff_t v) const { return load<Integers>(end + v * kLanes); }
    FA_INLINE Integers contain(int v, int key) const {
      return (begins(v) <= key) & (ends(v) > key);
    }
  };

  // Replaces each row's band by its runs. `all_` becomes what their longest have in common.
  __attribute__((noinline)) void narrow(const Block& block, const int* heads) {
    any_ = {0, 0};
    for (int row = 0; row < rows_; ++row) {
      const KeyRuns own = block.tables->runs_of(block.batch, block.sequence, heads[row],
                                                queries_[row], runs_of_lanes_[0].of(row));
      for (; runs_ < own.count; ++runs_) runs_of_lanes_[runs_] = {};
      Range longest{0, 0};
      runs_of_lanes_[0].set(row, longest);
      for (int i = 0; i < own.count; ++i) {
        runs_of_lanes_[i].set(row, own.runs[i]);
        if (own.runs[i].size() > longest.size()) longest = own.runs[i];
      }
      any_ = hull_of(any_, own.hull());
      all_ = overlap(all_, longest);
      inexact_ |= static_cast<uint32_t>(!own.are_exact && own.count > 0) << row;
    }
  }

  __attribute__((noinline)) Range hull_among(Range keys) const {
    Integers first = Integers{} + keys.end;
    Integers last = Integers{} + keys.begin;
    for (int i = 0; i < runs_; ++i) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Integers begin = runs_of_lanes_[i].begins(v);
        const Integers end = runs_of_lanes_[i].ends(v);
        const Integers meets = (begin < keys.end) & (end > keys.begin);
        first = (meets & (begin < first)) ? begin : first;
        last = (meets & (end > last)) ? end : last;
      }
    }
    Range hull{keys.end, keys.begin};
    for (int lane = 0; lane < kLanes; ++lane) {
      hull = {lesser<int>(hull.begin, first[lane]), greater<int>(hull.end, last[lane])};
    }
    return overlap(hull, keys);
  }

  __attribute__((noinline)) void hide_gaps(Range keys, Lanes* scores) const {
    for (int key = keys.begin; key < keys.end; ++key, ++scores) {
      for (int v = 0; v * kLanes < rows_; ++v) {
        Integers shown{};
        for (int i = 0; i < runs_; ++i) shown |= runs_of_lanes_[i].contain(v, key);
        scores->vector[v] = shown ? scores->vector[v] : broadcast(-kInfinity);
      }
    }
  }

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

  static_assert(kPanelRows <= 32);

  TreeMask tree_;
  int rows_;
  int runs_;          // the most that a row has
  uint32_t inexact_;  // a bit for each row
  bool has_tables_;
  Range any_;
  Range all_;
  int queries_[kPanelRows];
  Runs runs_of_lanes_[kMaxRanges];
};

}  // namespace flashattn::cpu::FA_TARGET
