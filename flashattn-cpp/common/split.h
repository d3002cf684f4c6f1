// Split-KV scheduling for decoding on GPUs. A tile is a few query rows of one key head: some
// tokens, each with the group's heads. Workers form a grid: a worker's column fixes its heads, and
// its slot the tiles and keys.
#pragma once

#include "common/divisor.h"
#include "common/sequence.h"

namespace flashattn {

// The rows of one tile in one column. Those that exist come first.
struct TileRows {
  int batch;
  int first_token;  // on q's token axis
  int first_head;
  Divisor heads;  // of each token
  int count;

  FA_INLINE int token(int row) const { return first_token + row / heads; }
  FA_INLINE int head(int row) const { return first_head + row % heads; }
};

// A sequence's work, in steps of keys. Spare steps at each tile's end model its set-up cost.
struct Cost {
  static constexpr int kSpareSteps = 3;

  int tiles;
  int steps;

  FA_INLINE int64_t total() const { return int64_t{tiles} * steps; }
};

struct Split {
  enum Mode : int {
    kEven,   // every slot takes the same number of steps, wherever that cuts a tile
    kWhole,  // likewise, but a tile goes whole to the slot in which it starts
    kFixed,  // each sequence is one tile, and is cut by its own length among slots of its own
  };
  static constexpr int kLeastSteps = 4;  // of a slot: fewer are not worth its set-up and merge
  static constexpr int kMostFixedParts = 16;
  static constexpr int kFixedPartKeys = 1024;

  Mode mode;
  Range query_counts;  // sequences with other numbers of queries are left to another launch
  int slots;
  int group;
  Divisor head_parts;  // the columns of one key head: several if its group does not fit one worker
  Divisor columns;
  Divisor tile_tokens;
  Divisor tile_heads;
  Divisor step_keys;
  // Below tile_tokens if columns divide a tile's tokens too, which needs a single key head.
  int column_tokens;
  // A slot may exceed an even split by this many steps, to avoid cutting a tile.
  int slack_steps;
  int most_tile_keys;  // that the band lets any tile see

  FA_INLINE int key_head(int column) const { return column / head_parts; }

  FA_INLINE Range queries(const Sequence& s, int tile) const {
    return {tile * tile_tokens, lesser((tile + 1) * tile_tokens, s.q_len)};
  }

  FA_INLINE TileRows rows(int b, const Sequence& s, int tile, int column) const {
    const int skipped = column % head_parts * tile_heads;
    const int heads = lesser<int>(group - skipped, tile_heads);
    const Range tokens = queries(s, tile);
    return {b, s.q_start + tokens.begin, key_head(column) * group + skipped, tile_heads,
            tokens.size() * heads};
  }

  // Likewise where column_tokens may be fewer than tile_tokens. There may be no rows.
  FA_INLINE TileRows own_rows(int b, const Sequence& s, int tile, int column) const {
    const int skipped = column % head_parts * tile_heads;
    const Range tokens = queries(s, tile);
    const int first = lesser(tokens.begin + column / head_parts * column_tokens, tokens.end);
    return {b, s.q_start + first, skipped, tile_heads,
            lesser(tokens.end - first, column_tokens) * lesser<int>(group - skipped, tile_heads)};
  }

  // An upper bound. Every worker computes it for every sequence before it starts, so the band's
  // limit, most_tile_keys, comes from the host.
  FA_INLINE Cost cost(const Sequence& s) const {
    const int seen = s.chunk == 0 || s.q_len == 0 ? s.k_len : s.keys_of_any({0, s.q_len}).size();
    return {query_counts.contains(s.q_len) ? ceil_div(s.q_len, tile_tokens) : 0,
            ceil_div(lesser(seen, most_tile_keys), step_keys) + Cost::kSpareSteps};
  }

  // For sequences of up to `queries` queries.
  static int most_keys_of_tile(const Attention& a, int tile_tokens, int queries) {
    const int64_t band = a.window_left + a.window_right + tile_tokens;
    const int64_t reach = a.has_diagonal ? a.diagonal + queries + a.window_right : band;
    return static_cast<int>(clamped<int64_t>(lesser(band, reach), 0, kMaxTokens));
  }

  // The keys of a range of a tile's steps.
  FA_INLINE Range keys(const Sequence& s, int tile, Range steps) const {
    const Range all = s.keys_of_any(queries(s, tile));
    return {all.begin + steps.begin * step_keys,
            lesser(all.begin + steps.end * step_keys, all.end)};
  }

  FA_INLINE static int fixed_parts(int keys) {
    return clamped(ceil_div(keys, kFixedPartKeys), 1, kMostFixedParts);
  }
};

// The neighbouring slots among which a tile is cut.
struct Parts {
  int first_slot;
  int count;
};

// One worker's contiguous run of keys for one tile.
struct Segment {
  int batch;
  Sequence sequence;
  int tile;
  Range steps;
  Parts parts;
};

}  // namespace flashattn
