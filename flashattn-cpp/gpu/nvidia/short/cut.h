// How the kernels for short sequences divide a call among thread blocks, and what that costs. The
// times are microseconds on an H200, from a fit to some 500 calls under every cut.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu::nvidia {

// A forward block takes a piece of a sequence's queries in one head, and a part of their keys.
struct ShortCut {
  Divisor pieces;       // of a sequence. One that has more is left to a later kernel
  int piece_queries;    // a power of two; at most a tile if there are several parts
  int teams;            // of warps, each of which covers the piece's first tile
  Divisor parts;        // the blocks of a cluster
  int held_keys;        // a multiple of the tile
  int least_bytes = 0;  // of shared memory, whether it uses them or not
};

// A backward cluster takes one key head of a sequence, and its blocks divide the queries.
struct ShortBackwardCut {
  int warps;
  Divisor parts;
  int least_bytes = 0;
};

template <class Cut>
struct Timed {
  Cut cut;
  double microseconds;
};

// The host does not know the lengths of a ragged batch, so each sequence gets one thread block.
inline constexpr int kRaggedPiece = 256;

// The most that so many consecutive queries see.
inline int keys_of_piece(const Attention& a, int queries) {
  return static_cast<int>(lesser<int64_t>(a.k_tokens, a.window_left + a.window_right + queries));
}

// Whether no cut gives a grid too many blocks.
inline bool fits_grid(const Attention& a) {
  const double slabs = a.cu_q ? 1 : ceil_div(a.q_tokens, 16);
  return 16 * slabs * a.batch * a.q_heads <= INT32_MAX;
}

// For a batch that fills the GPU.
ShortCut plain_cut(const Attention& a);

// Both are for a plug-in that kTakesSmallCalls, and a batch that is not ragged. The time is
// infinite if no cut fits the card.
Timed<ShortCut> fastest_cut(const Queue& queue, const Attention& a);
Timed<ShortBackwardCut> fastest_backward_cut(const Queue& queue, const Attention& a);

// A call of single queries, with the heads of a group as the queries of one head. Any other call,
// and one with an option that depends on the head or the position, stays as it is.
Attention with_heads_as_queries(Attention a);

}  // namespace flashattn::gpu::nvidia
