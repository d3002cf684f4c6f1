// Which tiles of its split a Bundle reads, and which of their keys each row sees.
#pragma once

#include "cpu/kernel/cache_tile.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/walk.h"

namespace flashattn::cpu::FA_TARGET {

// A bundle row's query and head. Spare rows, which pad a quad, repeat the last real one.
struct RowPlace {
  int query;
  int head;
  bool is_spare;

  FA_INLINE RowPlace(const Attention& a, const Bundle& bundle, int quad, int row_in_quad) {
    const int row = quad % bundle.quads_per_head() * kQuadRows + row_in_quad;
    const int real = lesser(row, bundle.rows - 1);
    query = real / a.group();
    head = (bundle.k_heads.begin + quad / bundle.quads_per_head()) * a.group() + real % a.group();
    is_spare = row != real;
  }
};

FA_INLINE int quads_of(const Bundle& bundle) {
  return bundle.k_heads.size() * bundle.quads_per_head();
}

// What the tables leave to the rows of a bundle.
class BundleMask {
 public:
  // A bit for each key of a tile, for each row of each quad.
  struct Seen {
    uint16_t rows[kMaxBundleRows];
    uint32_t by_any;
    bool by_all;  // all keys
  };
  static_assert(kDecodeKeys == 16);

  BundleMask(const Attention& a, const Bundle& bundle, const TreeMask& tree)
      : a_(a), batch_(bundle.batch), count_(a.has_tables() ? quads_of(bundle) * kQuadRows : 0) {
    for (int i = 0; i < count_; ++i) {
      const RowPlace place(a, bundle, i / kQuadRows, i % kQuadRows);
      Row& row = rows_[i];
      row = {bundle.tables->runs_of(batch_, bundle.sequence, place.head, place.query,
                                    tree.keys_of(bundle.sequence, place.query)),
             place.query, place.head, false};
      row.repeats = i > 0 && place.query == rows_[i - 1].query &&
                    (place.head == rows_[i - 1].head || !a.tables_differ_by_head());
      adds_terms_ |= !row.runs.are_exact && a.bias.data != nullptr;
    }
  }

  FA_INLINE explicit operator bool() const { return count_ > 0; }
  FA_INLINE bool adds_terms() const { return adds_terms_; }

  // The first key from `from` on that a row may see, or kMaxTokens.
  __attribute__((noinline)) int next_key(int from) const {
    int next = kMaxTokens;
    for (int i = 0; i < count_; ++i) {
      const KeyRuns& own = rows_[i].runs;
      for (int run = 0; run < own.count; ++run) {
        if (own.runs[run].end > from) next = lesser(next, own.runs[run].begin);
      }
    }
    return greater(next, from);
  }

  __attribute__((noinline)) void look_at(Range tile, Seen& seen) const {
    uint32_t by_any = 0;
    uint32_t by_all = UINT32_MAX;
    uint32_t bits = 0;
    for (int i = 0; i < count_; ++i) {
      if (!rows_[i].repeats) bits = seen_by(rows_[i], tile);
      seen.rows[i] = static_cast<uint16_t>(bits);
      by_any |= bits;
      by_all &= bits;
    }
    seen.by_any = by_any;
    seen.by_all = by_all == (1U << tile.size()) - 1;
  }

 private:
  struct Row {
    KeyRuns runs;
    int query;
    int head;
    bool repeats;  // whether it sees what the row before it does
  };

  FA_INLINE uint32_t seen_by(const Row& row, Range tile) const {
    KeyBits bits = 0;
    for (int run = 0; run < row.runs.count; ++run) bits |= bits_of(row.runs.runs[run], tile);
    if (!row.runs.are_exact && bits != 0) bits &= read_shown(a_, batch_, row.query, row.head, tile);
    return static_cast<uint32_t>(bits);
  }

  const Attention& a_;
  int batch_;
  int count_;
  bool adds_terms_ = false;
  Row rows_[kMaxBundleRows];
};

// A tile of a SplitWalk.
struct SplitTile {
  TileSlots slots;
  uint64_t keepers;       // a bit for each row of each quad, set if the row keeps its block
  BundleMask::Seen seen;  // only with tables
};

// Iterates over the tiles of a split of which some row of a bundle sees a key.
class SplitWalk {
 public:
  static_assert(kMaxBundleRows <= 64);

  FA_INLINE SplitWalk(const Attention& a, const Bundle& bundle, const TreeMask& tree, Range split)
      : walk_(a.kept), mask_(a, bundle, tree), split_(split), rest_(a.kept ? Range{0, 0} : split) {
    for (int row = 0; a.kept && row < quads_of(bundle) * kQuadRows; ++row) {
      const RowPlace place(a, bundle, row / kQuadRows, row % kQuadRows);
      const Range keys = overlap(tree.keys_of(bundle.sequence, place.query), split);
      walk_.add(bundle.batch, place.head, place.query, place.is_spare ? Range{0, 0} : keys);
    }
  }

  FA_INLINE const BundleMask& mask() const { return mask_; }

  // Finds the next tile. It has no keys at the end.
  FA_INLINE void advance(const Attention& a, const Bundle& bundle, SplitTile& tile) {
    if (a.indices) {
      tile.slots.gather(a, bundle, rest_);
    } else if (mask_) {
      advance_to_seen(a, bundle, tile);
    } else {
      tile.slots.assign(a, bundle, next_keys());
    }
    tile.keepers = keepers_;
  }

 private:
  FA_INLINE Range next_keys() {
    if (rest_.size() == 0 && walk_.upcoming().size() > 0) enter_block();
    const Range keys{rest_.begin, lesser(rest_.begin + kDecodeKeys, rest_.end)};
    rest_.begin = keys.end;
    return keys;
  }

  __attribute__((noinline)) void enter_block() {
    rest_ = overlap(walk_.upcoming(), split_);
    keepers_ = 0;
    walk_.advance([&](int row) FA_INLINE_LAMBDA { keepers_ |= uint64_t{1} << row; });
  }

  // A key that no row sees may hold NaN, so one that is seen is read in its place.
  __attribute__((noinline)) void advance_to_seen(const Attention& a, const Bundle& bundle,
                                                 SplitTile& tile) {
    Range keys = next_keys();
    for (; keys.size() > 0; keys = next_keys()) {
      mask_.look_at(keys, tile.seen);
      if (tile.seen.by_any != 0) break;
      const int hidden = mask_.next_key(rest_.begin) - rest_.begin;
      rest_.begin = lesser(rest_.begin + hidden / kDecodeKeys * kDecodeKeys, rest_.end);
    }
    tile.slots.assign(a, bundle, keys);
    if (keys.size() > 0 && !tile.seen.by_all) tile.slots.keep_only(tile.seen.by_any);
  }

  KeptWalk<kMaxBundleRows> walk_;
  BundleMask mask_;
  Range split_;
  Range rest_;  // of the block of keys, or of the split if the call has no blocks
  uint64_t keepers_ = UINT64_MAX;
};

}  // namespace flashattn::cpu::FA_TARGET
