// How the tuned kernels walk a BlockMap, and mask a tile that is only partly kept.
#pragma once

#include "gpu/kernels/block_map.h"
#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// A bit for each of a row's 32 tiles from 32 * index on that is kept, or with kPlain, that is plain
// if it is kept.
template <bool kPlain = false>
FA_DEVICE uint32_t tile_bits(MapRow row, int index) {
  if (row.run_count == 0) {
    if (!kPlain) return row.bits()[index];
    return row.has_plain_bits ? row.plain_bits(index) : kAllLanes;
  }
  uint32_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < row.run_count; ++i)
    bits |= word_of(kPlain ? row.runs()[i].plain : row.runs()[i].kept, 32 * index);
  return bits;
}

// The warp finds the next kept tile after `tile`, or else `end`. With a map, `end` is the end of
// the row's span.
FA_DEVICE int next_tile(MapRow row, int tile, int end) {
  const int from = tile + 1;
  if (uniform(!row || from >= end) != 0) return from;
#pragma unroll 1
  for (int first = from / 32;; first += kLanes) {
    const int i = first + lane_index();
    // Clamped, since a branch would make ptxas stop using uniform registers.
    const uint32_t bits = tile_bits(row, lesser(i, (end - 1) / 32)) &
                          (i == from / 32 ? kAllLanes << (from % 32) : kAllLanes);
    const uint32_t least = min_of_lanes(bits != 0 ? lesser(32 * i + lowest_one(bits), end) : end);
    if (least < end || 32 * (first + kLanes) >= end) return uniform(static_cast<int>(least));
  }
}

// Whether the tables leave a kept tile's scores as they are.
FA_DEVICE bool is_plain_tile(MapRow row, unsigned tile) {
  return !row || (tile_bits<true>(row, tile / 32) >> (tile % 32) & 1) != 0;
}

// Walks a row of the map, or without one all tiles. It reads the map only once for each run of
// kept tiles that are all plain, or all not. The whole warp makes each call.
class MapWalk {
 public:
  // `tile` is kept, or else the row has none.
  FA_DEVICE void enter(MapRow row, unsigned tile) {
    run_end_ = INT32_MAX;
    is_plain_ = true;
    if (uniform(!row) != 0) return;
    const uint32_t words[] = {tile_bits(row, tile / 32), tile_bits<true>(row, tile / 32)};
    const uint32_t kept = shuffle(words[0], 0) >> (tile % 32);
    const uint32_t plain = shuffle(words[1], 0) >> (tile % 32);
    if (kept == 0) return;
    is_plain_ = (plain & 1) != 0;
    run_end_ = static_cast<int>(tile) + __clz(__brev(~(kept & (is_plain_ ? plain : ~plain))));
  }

  // Moves on to the next kept tile, or else to `end`.
  FA_DEVICE int after(MapRow row, int tile, int end) {
    if (tile + 1 < run_end_) return tile + 1;
    const int next = next_tile(row, tile, end);
    if (next < end) enter(row, next);
    return next;
  }

  FA_DEVICE bool is_plain() const { return is_plain_; }

 private:
  int run_end_;
  bool is_plain_;
};

// How many kept tiles come after `tile`.
FA_DEVICE int count_after(MapRow row, int tile) {
  int count = __popc(row.bits()[tile / 32] >> (tile % 32)) - 1;
#pragma unroll 1
  for (int i = tile / 32 + 1; 32 * i < row.span().end; ++i) count += __popc(row.bits()[i]);
  return count;
}

// A bit from each lane: whether its query keeps the block of its key.
FA_DEVICE uint32_t poll_kept(const Attention& a, const Sequence& s, int b, int head, int query,
                             int key) {
  const bool kept =
      query < s.q_len && key < s.k_len && a.kept.row(b, head, query).keeps(key / a.kept.keys);
  __syncwarp();
  return __ballot_sync(kAllLanes, kept);
}

// Masks a slab of queries. `first_key` is a multiple of kColumns.
template <int kColumns>
FA_DEVICE void hide_blocks(Fragment<kColumns>& scores, const Attention& a, const Sequence& s, int b,
                           int head, int first_query, int first_key) {
  static_assert(kColumns <= 128);
  const int lane = lane_index();
  const uint32_t kept = poll_kept(a, s, b, head, first_query + lane % kWarpRows,
                                  first_key + (kColumns > 64 ? lane / kWarpRows * 64 : 0));
  if (kept == kAllLanes) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      if (((kept >> (lane / 4)) & (1U << (8 * r + i / 16 * kWarpRows))) == 0)
        scores.at(r, i) = -kInfinity;
    }
  }
}

// Masks a slab of keys, which lie in one block.
template <int kColumns>
FA_DEVICE void hide_queries(Fragment<kColumns>& scores, const Attention& a, const Sequence& s,
                            int b, int head, int first_query, int first_key) {
  static_assert(kColumns <= kLanes);
  const int lane = lane_index();
  const uint32_t kept = poll_kept(a, s, b, head, first_query + lane, first_key) >> (lane % 4 * 2);
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    if ((kept & (1U << (i / 2 * 8 + i % 2))) == 0) scores.at(0, i) = scores.at(1, i) = -kInfinity;
  }
}

}  // namespace flashattn::gpu::nvidia
