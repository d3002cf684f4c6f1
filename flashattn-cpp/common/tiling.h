// Forward's tile scheduler: numbers query tiles in the order in which a GPU should start them.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// A sequence's queries are cut into tiles of equal height; `index` counts from the first.
struct TileId {
  int batch;
  int head;
  int index;
};

// Whether later queries are likely to see more keys. A table with rows for each head is rather a
// dense bias, whose tiles cost the same.
FA_INLINE bool may_slope(const Attention& a) {
  return a.is_banded() || (a.survey && a.tables_differ_by_query() && !a.tables_differ_by_head());
}

// Orders the tiles of `heads` heads that have `tiles` each; the result's batch is 0. Heads go in
// sections, whose keys share the L2 cache. Within a section the last queries, the longest under a
// causal mask, go first, so the grid ends on short tiles. The last section has one to three times
// `section_tiles`: short sequences gain more from L2, and long ones need more tiles to balance the
// end. Earlier sections need no balance, so they also keep to `cached_tiles`.
FA_INLINE TileId order_tiles(int position, int heads, int tiles, int section_tiles,
                             int cached_tiles = INT32_MAX) {
  constexpr int kPreferredHeads = 16;
  const int last_heads = lesser(
      clamped(kPreferredHeads, ceil_div(section_tiles, tiles), ceil_div(3 * section_tiles, tiles)),
      heads);
  const int head = position / tiles;  // some head of the position's section
  int first_head = heads - last_heads;
  int width = last_heads;
  if (head < first_head) {
    // They are counted from the last, so the first may be narrower.
    const int usual = clamped(cached_tiles / tiles, 1, last_heads);
    const int end = head + (first_head - 1 - head) % usual + 1;
    first_head = greater(end - usual, 0);
    width = end - first_head;
  }
  position -= first_head * tiles;
  return {0, first_head + position % width, tiles - 1 - position / width};
}

// The query tiles of a whole call.
struct Tiling {
  int rows;           // the height of a tile
  int section_tiles;  // see order_tiles
  int cached_tiles;   // likewise
  // If lengths are on the device: the checked sequences, and prefix sums of one head's tiles in
  // each. Otherwise null.
  Sequence* sequences;
  int* tiles_before;
  // Whether a dense batch is ordered by head first, so that a broadcast bias stays in L2.
  bool heads_outer;

  // The host's upper bound on one head's tiles in all sequences.
  FA_INLINE int64_t most_per_head(const Attention& a) const {
    return a.cu_q ? int64_t{a.q_tokens} / rows + a.batch
                  : int64_t{a.batch} * ceil_div(a.q_tokens, rows);
  }

  FA_INLINE int count(const Attention& a) const {
    return a.q_heads * (sequences ? tiles_before[a.batch] : a.batch * ceil_div(a.q_tokens, rows));
  }

  FA_INLINE TileId locate(const Attention& a, int position) const {
    if (!a.has_query_lengths()) {
      const TileId id = order_tiles(position, a.batch * a.q_heads, ceil_div(a.q_tokens, rows),
                                    section_tiles, cached_tiles);
      if (heads_outer) return {id.head % a.batch, id.head / a.batch, id.index};
      return {id.head / a.q_heads, id.head % a.q_heads, id.index};
    }
    const int tile = position / a.q_heads;
    const int b = last_where(a.batch, [&](int i) { return tiles_before[i] <= tile; });
    const TileId id =
        order_tiles(position - tiles_before[b] * a.q_heads, a.q_heads,
                    tiles_before[b + 1] - tiles_before[b], section_tiles, cached_tiles);
    return {b, id.head, id.index};
  }

  FA_INLINE Sequence sequence(const Attention& a, int b) const {
    return sequences ? sequences[b] : read_sequence(a, b);
  }
};

}  // namespace flashattn
