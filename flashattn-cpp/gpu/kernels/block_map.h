// The tile map: blocks, masks, ranges and biases at a kernel's own tile sizes, with a bit for each
// query tile and key tile that have scores to compute. The main loop walks the set bits instead of
// a range.
#pragma once

#include "common/backend.h"
#include "common/backward_tiling.h"

namespace flashattn::gpu {

// What the i-th ranges of a tile's queries do, in tiles of keys.
struct TileRun {
  Range kept;   // spans those that any of them touches
  Range plain;  // those that all of them cover
};

// One query tile's bits for its sequence's key tiles, or the reverse.
struct MapRow {
  static constexpr int kHeaderWords = 3;

  uint32_t* words;      // null where there is no map
  bool has_plain_bits;  // if not, all kept tiles are plain
  int run_count;        // if not 0, so many TileRuns stand in place of all bits

  FA_INLINE explicit operator bool() const { return words != nullptr; }
  // From the first set bit to after the last; {0, 0} if there is none.
  FA_INLINE Range span() const { return {static_cast<int>(words[0]), static_cast<int>(words[1])}; }
  FA_INLINE int count() const { return static_cast<int>(words[2]); }
  FA_INLINE uint32_t* bits() const { return words + kHeaderWords; }
  // The "plain" tiles, whose scores the tables leave as they are. These words lie backwards before
  // the header.
  FA_INLINE uint32_t& plain_bits(int word) const { return words[-1 - word]; }
  FA_INLINE TileRun* runs() const { return reinterpret_cast<TileRun*>(bits()); }
};

// The neighbouring query heads that share a row of the map.
inline int heads_alike(const Attention& a) {
  return a.tables_differ_by_head() ? 1 : a.kept ? int{a.kept.heads} : a.q_heads;
}

struct BlockMap {
  uint32_t* words;
  int bit_words;    // in a row
  int plain_words;  // as many, or 0
  int heads;        // that have distinct rows
  Divisor heads_alike;
  int run_count;

  FA_INLINE int row_words() const { return plain_words + MapRow::kHeaderWords + bit_words; }

  // `tile` counts across the batch.
  FA_INLINE MapRow row(int tile, int query_head) const {
    if (words == nullptr) return {};
    return {words + (int64_t{tile} * heads + query_head / heads_alike) * row_words() + plain_words,
            plain_words > 0, run_count};
  }

  uint64_t word_count(int tiles) const { return uint64_t{1} * tiles * heads * row_words(); }
};

// The shape of a map, without memory, whose rows cover `tokens`.
inline BlockMap size_map(const Attention& a, int tokens, int tile_tokens) {
  const int words = greater(ceil_div(ceil_div(tokens, tile_tokens), 32), 1);
  return {nullptr, words, a.survey ? words : 0, a.q_heads / heads_alike(a), heads_alike(a), 0};
}

// Likewise for forward. Under ranges alone, its rows are runs, and so its memory is linear.
inline BlockMap size_forward_map(const Attention& a, int tile_keys) {
  BlockMap map = size_map(a, lesser(a.k_tokens, a.most_keys), tile_keys);
  if (a.kept || a.mask.data != nullptr || a.bias.data != nullptr) return map;
  map.run_count = a.ranges.count;
  map.bit_words = map.run_count * static_cast<int>(sizeof(TileRun) / sizeof(uint32_t));
  map.plain_words = 0;
  return map;
}

// Whether a tile can be kept only in part, and so needs masking.
FA_INLINE bool splits_tiles(const KeptBlocks& kept, int tile_queries, int tile_keys) {
  return kept.queries % tile_queries != 0 || kept.keys % tile_keys != 0;
}

// Fills in a row for each tile of queries, and checks the lists. `sequences` are as in Tiling.
void map_queries(const Queue& queue, const Attention& a, const Sequence* sequences,
                 const Pieces& queries, int tile_keys, const BlockMap& map);

// Fills in a row for each tile of keys, from the map of the queries.
void map_keys(const Queue& queue, const Attention& a, const BackwardTiling& tiling,
              const BlockMap& of_queries, const BlockMap& map);

}  // namespace flashattn::gpu
