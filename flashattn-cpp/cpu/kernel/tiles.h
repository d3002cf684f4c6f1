// Which tiles of keys a block's panels need, and which keys of a tile they see.
#pragma once

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/panel.h"

namespace flashattn::cpu::FA_TARGET {

// The part of the first tile, from key `from` on, that some panel may see; empty at the end. Tiles
// and steps count from the start of `grid`, so that a panel's arithmetic does not depend on its
// block.
template <class AnyPanel>
FA_INLINE Range next_tile(const AnyPanel* panels, int count, int from, Range grid, int step) {
  Range rest{0, 0};
  for (int i = 0; i < count; ++i) rest = hull_of(rest, panels[i].mask.keys_among({from, grid.end}));
  if (rest.size() == 0) return rest;
  const int end = in_steps({rest.begin, rest.begin + 1}, kTileKeys, grid).end;
  return in_steps({rest.begin, lesser(rest.end, end)}, step, grid);
}

// A key that the tables hide from all rows may hold NaN, which a weight of 0 would not cancel. So a
// key that is seen is fetched in its place.
class SeenKeys {
 public:
  // `keys` are at most a tile.
  template <class AnyPanel>
  FA_INLINE SeenKeys(const Attention& a, const AnyPanel* panels, int count, Range keys)
      : keys_(keys), unseen_(a.has_tables() ? keys.size() : 0) {
    if (unseen_ == 0) return;
    for (Integers& vector : seen_) vector = Integers{};
    for (int i = 0; i < count && unseen_ > 0; ++i) add(a, panels[i]);
    if (unseen_ > 0 && has_any()) choose_stand_ins();
  }

  FA_INLINE bool has_any() const { return unseen_ < keys_.size(); }

  // Fetches the keys, if any is seen. Returns whether it did.
  template <class Tile>
  FA_INLINE bool fetch(const KeySource& source, Tile& tile) const {
    if (!has_any()) return false;
    tile.fetch(unseen_ == 0 ? source : source.with_stand_ins(keys_.begin, stand_ins_), keys_);
    return true;
  }

 private:
  static constexpr int kVectors = kTileKeys / kLanes;

  __attribute__((noinline)) void add(const Attention& a, const Panel& panel) {
    const Mask& mask = panel.mask;
    if (mask.keys_among(keys_).size() == 0) return;
    if (!mask.needs_terms() && !mask.hides_some(keys_)) {
      unseen_ = 0;
      return;
    }
    alignas(64) float terms[kTileKeys] = {};
    // Under a causal mask the last row sees most.
    for (int row = panel.rows - 1; row >= 0; --row) {
      const bool reads = mask.needs_terms(row);
      if (reads) read_terms(a, panel.batch, panel.query_of(row), panel.head[row], keys_, terms);
      Integers lacking{};
      Integers keys = lane_numbers(EachLane{}) + keys_.begin;
      for (ptrdiff_t v = 0; v * kLanes < keys_.size(); ++v, keys += kLanes) {
        const Integers shown = mask.shows(row, keys);
        seen_[v] |= reads ? shown & (load<Floats>(terms + v * kLanes) != -kInfinity) : shown;
        lacking |= ~seen_[v] & (keys < keys_.end);
      }
      if (any(lacking)) continue;
      unseen_ = 0;
      return;
    }
    unseen_ = 0;
    for (int i = 0; i < keys_.size(); ++i) unseen_ += is_seen(i) ? 0 : 1;
  }

  FA_INLINE bool is_seen(int i) const { return seen_[i / kLanes][i % kLanes] != 0; }

  __attribute__((noinline)) void choose_stand_ins() {
    int first = 0;
    while (!is_seen(first)) ++first;
    for (int i = 0; i < keys_.size(); ++i) stand_ins_[i] = keys_.begin + (is_seen(i) ? i : first);
  }

  Integers seen_[kVectors];
  int stand_ins_[kTileKeys];
  Range keys_;
  int unseen_;
};

}  // namespace flashattn::cpu::FA_TARGET
