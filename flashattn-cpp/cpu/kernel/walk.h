// Iterators over the kept blocks of keys, for block-sparse attention.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace flashattn::cpu::FA_TARGET {

// Visits, in ascending order, the blocks of keys that any of its rows keeps.
template <int kMostRows>
class KeptWalk {
 public:
  FA_INLINE explicit KeptWalk(const KeptBlocks& kept) : kept_(kept) {}

  // Adds a row, whose blocks count only if they have some of `keys`.
  FA_INLINE void add(int batch, int head, int query, Range keys) {
    const int row = count_++;
    next_[row] = kNone;
    if (keys.size() == 0) return;
    rows_[row] = kept_.row(batch, head, query);
    end_[row] = ceil_div(keys.end, kept_.keys);
    next_[row] = first_kept(row, keys.begin / kept_.keys);
    upcoming_ = lesser(upcoming_, next_[row]);
  }

  // The keys of the next block, which may pass the sequence's end; empty if there is none.
  FA_INLINE Range upcoming() const {
    if (upcoming_ == kNone) return {0, 0};
    return {upcoming_ * kept_.keys, (upcoming_ + 1) * kept_.keys};
  }

  // Steps over the next block, which exists, and calls visit(row) for each row that keeps it.
  template <class Visit>
  FA_INLINE void advance(const Visit& visit) {
    const int block = upcoming_;
    int least = kNone;
    for (int row = 0; row < count_; ++row) {
      if (next_[row] == block) {
        visit(row);
        next_[row] = first_kept(row, block + 1);
      }
      least = lesser(least, next_[row]);
    }
    upcoming_ = least;
  }

 private:
  static constexpr int kNone = INT32_MAX;

  // Never below `block`, even in a list that is out of order.
  FA_INLINE int first_kept(int row, int block) const {
    const KeptRow& kept = rows_[row];
    if (kept.is_list) {
      const int i = kept.entries_before(block);
      const bool found = i < kept.size && kept.entry(i) < static_cast<uint32_t>(end_[row]);
      return found ? static_cast<int>(kept.entry(i)) : kNone;
    }
    for (; block < end_[row]; ++block) {
      if (kept.keeps(block)) return block;
    }
    return kNone;
  }

  const KeptBlocks& kept_;
  KeptRow rows_[kMostRows];
  int end_[kMostRows];   // of the row's blocks
  int next_[kMostRows];  // the row's next block
  int count_ = 0;
  int upcoming_ = kNone;
};

// Takes a Block from tile to tile with just the rows that keep each, its "keepers". So panels are
// full, however little the rows have in common.
class Regrouping {
 public:
  Regrouping(const Attention& a, const Block& block)
      : a_(a),
        walk_(a.kept),
        keepers_(block),
        visible_(block.sequence.keys_of_any({0, block.sequence.q_len})) {
    const int group = a.group();
    const TreeMask tree(a, block.batch, block.sequence);
    for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
      const auto query = static_cast<int>(row / group);
      walk_.add(block.batch, block.k_head * group + static_cast<int>(row % group), query,
                tree.keys_of(block.sequence, query));
    }
    keepers_.rows = 0;
    keepers_.places = places_;
  }

  // Moves to the next tile. Returns false if there is none.
  bool advance() {
    has_new_rows_ = false;
    if (rest_.size() == 0 && !enter_block()) return false;
    tile_ = kept_tile_at(rest_.begin, visible_);
    rest_.begin = tile_.end;
    return true;
  }

  FA_INLINE Range tile() const { return tile_; }
  FA_INLINE const Block& keepers() const { return keepers_; }
  // Whether the keepers differ from those of the tile before.
  FA_INLINE bool has_new_rows() const { return has_new_rows_; }

  // Keys to prefetch.
  FA_INLINE Range ahead() const {
    const Range keys = rest_.size() > 0 ? rest_ : overlap(walk_.upcoming(), visible_);
    return keys.size() > 0 ? kept_tile_at(keys.begin, visible_) : keys;
  }

 private:
  bool enter_block() {
    const Range keys = walk_.upcoming();
    if (keys.size() == 0) return false;
    int count = 0;
    walk_.advance([&](int row) FA_INLINE_LAMBDA {
      has_new_rows_ |= count >= keepers_.rows || places_[count] != row;
      places_[count++] = row;
    });
    has_new_rows_ |= count != keepers_.rows;
    keepers_.rows = count;
    rest_ = overlap(keys, keys_of_block(a_, keepers_));
    return true;
  }

  const Attention& a_;
  KeptWalk<kMaxBlockRows> walk_;
  int places_[kMaxBlockRows];
  Block keepers_;
  Range visible_;
  Range tile_{};
  Range rest_{};  // of the block of keys
  bool has_new_rows_ = false;
};

}  // namespace flashattn::cpu::FA_TARGET
