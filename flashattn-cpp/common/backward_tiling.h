// Backward's tile scheduler on GPUs. A job holds a tile of keys, and loops over the blocks of
// queries that see it, or a slice of them, for some of the query heads of one key head.
#pragma once

#include "common/tiling.h"

namespace flashattn {

// Cuts each sequence's queries, or keys, into equal pieces, numbered across the batch.
struct Pieces {
  Divisor size;
  int each;     // in a sequence, if the tensor is dense
  int* before;  // if ragged, prefix sums of the sequences' pieces; else null
  int most;     // the host's upper bound on the total

  FA_INLINE int first(int b) const { return before != nullptr ? before[b] : b * each; }

  FA_INLINE int sequence_of(int piece, int batch) const {
    if (before == nullptr) return piece / each;
    return last_where(batch, [&](int b) { return before[b] <= piece; });
  }

  // The pieces of a sequence that overlap `tokens`.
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
  int part;  // among the jobs of its tile and key head
  int tile;  // in its sequence
  Sequence sequence;
  Range heads;
  Range blocks;     // in its sequence; if empty, the job's terms of dk and dv are 0
  int first_block;  // the number of the sequence's first in the batch
  int first_tile;
  float gain = 1;  // what dS is multiplied by before it is rounded
};

struct BackwardTiling {
  Pieces tiles;         // of keys. In a dense tensor they cover the padding too
  Pieces blocks;        // of queries
  Sequence* sequences;  // checked, if lengths live on the device; else null
  int parts;            // the jobs of a tile and key head, which divide its query heads and blocks
  Divisor slices;       // those that have the same heads; 1 if `ordered`, or with a tile map
  int section_tiles;    // see order_tiles
  // Whether sums are added in a fixed order. Then a sequence's last tile starts and adds first, as
  // under a causal mask it reaches any block first. Otherwise it starts last, being the shortest.
  bool ordered;

  FA_INLINE Sequence sequence(const Attention& a, int b) const {
    return sequences != nullptr ? sequences[b] : read_sequence(a, b);
  }

  FA_INLINE int jobs(const Attention& a) const { return a.k_heads * parts * tiles.first(a.batch); }

  // If `ordered`, a job waits only for jobs at earlier positions.
  FA_INLINE KeyJob locate(const Attention& a, int position) const {
    const int columns = a.k_heads * parts;
    // The sequences of a dense tensor are ordered together, as if they were further heads.
    const bool dense = tiles.before == nullptr;
    const int first = dense ? 0 : tiles.sequence_of(position / columns, a.batch);
    const int count = tiles.first(first + 1) - tiles.first(first);
    // A wider last section starts the longest jobs sooner, but long heads would not share L2.
    const bool widens = dense && !ordered && count <= section_tiles;
    const int wide = 3 * section_tiles;
    const TileId id =
        order_tiles(position - tiles.first(first) * columns, dense ? a.batch * columns : columns,
                    count, widens ? wide : section_tiles, widens ? wide : INT32_MAX);
    const int b = first + id.head / columns;
    const int column = id.head % columns;
    const int heads = a.q_heads * slices / columns;
    const int first_head = column / slices * heads;
    const int tile = ordered ? id.index : count - 1 - id.index;
    const Sequence s = sequence(a, b);
    const Range keys = tiles.tokens(tile, s.k_len);
    const Range all = blocks.holding(keys.size() > 0 ? s.queries_of_any(keys) : Range{0, 0});
    const int slice = column % slices;
    return {
        b,
        column / parts,
        column % parts,
        tile,
        s,
        {first_head, first_head + heads},
        {all.begin + all.size() * slice / slices, all.begin + all.size() * (slice + 1) / slices},
        blocks.first(b),
        tiles.first(b)};
  }

  // The key tiles that a block of queries sees.
  FA_INLINE Range tiles_of(const Sequence& s, int block) const {
    return tiles.holding(s.keys_of_any(blocks.tokens(block, s.q_len)));
  }
};

}  // namespace flashattn
