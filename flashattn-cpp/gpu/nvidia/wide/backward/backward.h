// Backward for wide heads. No block can hold such gradients of many keys, but each score costs so
// many products that P and dS may as well pass through memory. So the keys go in *rounds* of a few
// tiles of every sequence: one kernel stores their P and dS, and a second sums the three gradients
// from them. See docs/kernels/wide.md.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

// A tile's keys, a block's queries, and the channels of a job that sums a gradient.
inline constexpr int kWideSide = 128;

// What a tile of keys and a unit of queries leave for the gradients, by key and then by query.
struct StoredScores {
  uint16_t weights[kWideSide * kWideSide];    // P
  uint16_t gradients[kWideSide * kWideSide];  // dS, times the gain
};

struct WideRound {
  BackwardWork work;
  StoredScores* scores;  // for each unit, and each tile of the round
  float* query_sums;     // of dq over the rounds so far; null if there is only one
  Range tiles;           // of each sequence

  FA_INLINE StoredScores& scores_of(int64_t unit, int tile) const {
    return scores[unit * tiles.size() + (tile - tiles.begin)];
  }
};

// The jobs that divide so many channels.
FA_INLINE int strips_of(int channels) { return ceil_div(channels, kWideSide); }
FA_INLINE int key_strips(const Attention& a) {
  return strips_of(a.head_size) + strips_of(a.value_size);
}

// Both use the tile scheduler's counter that the other has cleared.
void launch_scores(const Queue& queue, const WideRound& round);
void launch_gradients(const Queue& queue, const WideRound& round);

}  // namespace flashattn::gpu::nvidia
