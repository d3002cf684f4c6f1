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

// Adds the keys of a tile that some row of a panel sees to those that are `known`.
__attribute__((noinline)) inline KeyBits add_seen(const Attention& a, const Panel& panel,
                                                  Range tile, KeyBits known) {
  const Mask& mask = panel.mask;
  const KeyBits most = bits_of(mask.keys_among(tile), tile);
  if (!mask.needs_terms() && !mask.hides_some(tile)) return most;
  // Under a causal mask the last row sees most.
  for (int row = panel.rows - 1; row >= 0 && (most & ~known) != 0; --row) {
    KeyBits own = 0;
    for (int i = 0; i < mask.runs(); ++i) own |= bits_of(mask.run(row, i), tile);
    if (mask.needs_terms(row) && (own & ~known) != 0) {
      own &= read_shown(a, panel.batch, panel.query_of(row), panel.head[row], tile);
    }
    known |= own;
  }
  return known;
}

// Fetches some keys, at most a tile, unless the tables hide them all. Returns whether it did. A key
// that no row sees is read as zeros: it may hold NaN, which a weight of 0 would not cancel.
template <class AnyPanel, class Tile>
FA_INLINE bool fetch_seen(const Attention& a, const AnyPanel* panels, int count,
                          const KeySource& source, Range keys, Tile& tile) {
  const KeyBits all = bits_of(keys, keys);
  KeyBits seen = a.has_tables() ? 0 : all;
  for (int i = count - 1; i >= 0 && seen != all; --i) seen = add_seen(a, panels[i], keys, seen);
  if (seen == 0) return false;
  tile.fetch(source.without(keys.begin, all & ~seen), keys);
  return true;
}

}  // namespace flashattn::cpu::FA_TARGET
