// What a call's surveyed tables do to each tile in a row of the tile map.
#pragma once

#include "gpu/math/visibility.cuh"

namespace flashattn::gpu {

// Both take keys that exist, of a sequence with `k_len`.
FA_DEVICE Range tiles_touched(Range keys, Divisor tile_keys) {
  if (keys.size() == 0) return {0, 0};
  return {keys.begin / tile_keys, ceil_div(keys.end, tile_keys)};
}

FA_DEVICE Range tiles_covered(Range keys, int k_len, Divisor tile_keys) {
  if (keys.size() == 0) return {0, 0};
  return {ceil_div(keys.begin, tile_keys),
          keys.end == k_len ? ceil_div(k_len, tile_keys) : keys.end / tile_keys};
}

// A bit for each of 32 tiles.
struct TileWord {
  uint32_t kept;   // some score is left
  uint32_t plain;  // no score is hidden or changed
};

// For a tile of up to 256 queries, all of which exist, by tiles of up to 128 keys. Each size is a
// multiple of a cell's, or divides it. The whole warp makes each call.
class TableTiles {
 public:
  FA_DEVICE TableTiles(const Attention& a, const Sequence& s, int b, int head, Range queries,
                       Divisor tile_keys)
      : a_(a), s_(s), batch_(b), head_(head), queries_(queries), tile_keys_(tile_keys) {
    const Range band = s.keys_of_any(queries);
    for (int first = queries.begin; first < queries.end; first += kLanes)
      keys_ = hull_of(keys_, within_ranges(a, s, b, head, {first, queries.end}, band));
    keeps_low_ = a.bias.data != nullptr && !is_anchored();
  }

  // No other word has a bit.
  FA_DEVICE Range words() const {
    return {keys_.begin / tile_keys_ / 32, ceil_div(ceil_div(keys_.end, tile_keys_), 32)};
  }

  FA_DEVICE TileWord word(int index) const {
    const int tile = 32 * index + lane_index() % 32;
    const Range keys{tile * tile_keys_, lesser((tile + 1) * tile_keys_, s_.k_len)};
    const bool exists = overlap(keys, keys_).size() > 0;
    const uint32_t mask = findings(a_.survey.mask_cells, exists ? keys : keys_);
    const uint32_t bias = findings(a_.survey.bias_cells, exists ? keys : keys_);
    const bool kept = exists && (mask & Survey::kHigh) != 0 &&
                      (bias & (Survey::kHigh | (keeps_low_ ? Survey::kLow : 0))) != 0;
    TileWord word{static_cast<uint32_t>(ballot(kept)),
                  static_cast<uint32_t>(ballot(((mask | bias) & Survey::kChanged) == 0))};
    if (a_.ranges) narrow_by_ranges(word, 32 * index);
    return word;
  }

 private:
  // Of the cells that hold a tile.
  FA_DEVICE uint32_t findings(const Rows& cells, Range keys) const {
    if (cells.data == nullptr) return Survey::kHigh;
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int query = lesser(queries_.begin + i / 2 * Survey::kCell, queries_.end - 1);
      all |= Survey::cell(cells, batch_, head_, query, i % 2 == 0 ? keys.begin : keys.end - 1);
    }
    return all;
  }

  // Whether each query is sure to see a high key, beside which the low ones count for nothing.
  // Ranges and blocks may hide that key, and the cells know nothing of them.
  FA_DEVICE bool is_anchored() const {
    if (a_.ranges || a_.kept) return false;
    for (int first = queries_.begin; first < queries_.end; first += Survey::kCell) {
      const Range keys = s_.keys_of_all({first, lesser(first + Survey::kCell, queries_.end)});
      const int end = keys.end == s_.k_len ? keys.end : keys.end / Survey::kCell * Survey::kCell;
      bool found = false;
#pragma unroll 4
      for (int key = round_up(keys.begin, Survey::kCell) + lane_index() * Survey::kCell; key < end;
           key += kLanes * Survey::kCell) {
        const auto has = [&](const Rows& cells, uint32_t finding) {
          return cells.data != nullptr &&
                 (Survey::cell(cells, batch_, head_, first, key) & finding) != 0;
        };
        found |= !has(a_.survey.bias_cells, Survey::kUnanchored) &&
                 !has(a_.survey.mask_cells, Survey::kChanged);
      }
      if (!any_lane(found)) return false;
    }
    return true;
  }

  // A lane takes a query at a time.
  FA_DEVICE void narrow_by_ranges(TileWord& word, int first_tile) const {
    uint32_t touched = 0;
    uint32_t uncovered = 0;
    for (int query = queries_.begin + lane_index(); query < queries_.end; query += kLanes) {
      const RangeRow row = a_.ranges.row(batch_, head_, query);
      const int count = row.is_bad() ? 0 : row.count;
      uint32_t covered = 0;
      for (int i = 0; i < count; ++i) {
        const Range keys = overlap(row.at(i), {0, s_.k_len});
        touched |= word_of(tiles_touched(keys, tile_keys_), first_tile);
        covered |= word_of(tiles_covered(keys, s_.k_len, tile_keys_), first_tile);
      }
      uncovered |= ~covered;
    }
    word.kept &= or_of_lanes(touched);
    word.plain &= ~or_of_lanes(uncovered);
  }

  const Attention& a_;
  const Sequence& s_;
  const int batch_;
  const int head_;
  const Range queries_;
  const Divisor tile_keys_;
  Range keys_{0, 0};  // that the band and the ranges span
  bool keeps_low_;
};

}  // namespace flashattn::gpu
