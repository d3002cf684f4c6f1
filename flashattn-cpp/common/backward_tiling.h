// How a GPU shares out backward. A job holds a tile of keys, and takes it through the blocks of
// queries that see it, for some of the query heads of one key head.
#pragma once

#include "common/tiling.h"

namespace flashattn {

// Cuts each sequence's queries, or keys, into pieces of one size, numbered through the batch.
struct Pieces {
  Divisor size;
  int each;     // in a sequence, if the tensor is dense
  int* before;  // if it is ragged, for each sequence and for the end; else null
  int most;     // in all, as far as the host can tell

  FA_INLINE int first(int b) const { return before != nullptr ? before[b] : b * each; }

  FA_INLINE int sequence_of(int piece, int batch) const {
    if (before == nullptr) return piece / each;
    return last_where(batch, [&](int b) { return before[b] <= piece; });
  }

  // Those of a sequence that hold some of the tokens.
  FA_INLINE Range holding(Range tokens) const {
    return tokens.size() > 0 ? Range{tokens.begin / size, ceil_div(tokens.end, size)} : Range{0, 0};
  }

  FA_INLINE Range tokens(int piece, int length) const {
    return {piece * size, lesser((piece + 1) * size, length)};
  }
};

struct KeyJob {
  int batch;
  int key_head;
  int part;  // of the key head's group
  int tile;  // in its sequence
  Sequence sequence;
  Range heads;
  Range blocks;     // in its sequence; empty if no query sees the tile, whose gradients are then 0
  int first_block;  // the number of the sequence's first in the batch
  int first_tile;
  float gain = 1;  // what dS is multiplied by before it is rounded
};

struct BackwardTiling {
  Pieces tiles;         // of keys. In a dense tensor they cover the padding too
  Pieces blocks;        // of queries
  Sequence* sequences;  // checked, if lengths live on the device; else null
  int parts;            // the jobs among which a key head's group is shared
  int section_tiles;    // see order_tiles
  // Whether sums are added up in a fixed order. Then a sequence's last tile starts first and adds
  // first: under a causal mask it is also the first to reach any block. Otherwise it starts last,
  // being the shortest.
  bool ordered;

  FA_INLINE Sequence sequence(const Attention& a, int b) const {
    return sequences != nullptr ? sequences[b] : read_sequence(a, b);
  }

  FA_INLINE int jobs(const Attention& a) const { return a.k_heads * parts * tiles.first(a.batch); }

  // If `ordered`, a job's turn at any sum comes after that of jobs at earlier positions only.
  FA_INLINE KeyJob locate(const Attention& a, int position) const {
    const int columns = a.k_heads * parts;
    // The sequences of a dense tensor are ordered together, as if they were further heads.
    const bool dense = tiles.before == nullptr;
    const int first = dense ? 0 : tiles.sequence_of(position / columns, a.batch);
    const int count = tiles.first(first + 1) - tiles.first(first);
    const TileId id = order_tiles(position - tiles.first(first) * columns,
                                  dense ? a.batch * columns : columns, count, section_tiles);
    const int b = first + id.head / columns;
    const int column = id.head % columns;
    const int heads = a.q_heads / columns;
    const int tile = ordered ? id.index : count - 1 - id.index;
    const Sequence s = sequence(a, b);
    const Range keys = tiles.tokens(tile, s.k_len);
    return {b,
            column / parts,
            column % parts,
            tile,
            s,
            {column * heads, (column + 1) * heads},
            blocks.holding(keys.size() > 0 ? s.queries_of_any(keys) : Range{0, 0}),
            blocks.first(b),
            tiles.first(b)};
  }

  // The tiles whose jobs come to a block.
  FA_INLINE Range tiles_of(const Sequence& s, int block) const {
    return tiles.holding(s.keys_of_any(blocks.tokens(block, s.q_len)));
  }
};

}  // namespace flashattn
