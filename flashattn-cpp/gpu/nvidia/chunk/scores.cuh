// The options of chunks, on 16 rows of a tile: the score modifiers, and trees of drafts.
#pragma once

#include "common/tree.h"
#include "gpu/nvidia/chunk/tile.cuh"
#include "gpu/nvidia/scores.cuh"

namespace flashattn::gpu::nvidia {

constexpr int kMaskWords = 2;  // of 16 keys, that a lane reads of a row at once
constexpr int kMaskKeys = 16 * kMaskWords * kLanes;

// How far from `key` on a mask is found to hide nothing from the 16 rows from `first_row` on. The
// warp reads the aligned words that begin within kMaskKeys.
FA_DEVICE int open_words_end(const ChunkParams& params, const ChunkTile& tile, int first_row,
                             int key) {
  constexpr int kAtOnce = 4;
  constexpr uint32_t kTrue = 0x01010101;
  const Rows& mask = params.a.mask;
  const bool by_query = mask.head_stride == 0;
  const int stride = by_query ? int{params.group} : 1;  // to a row with another mask
  const int k_len = tile.sequence.k_len;
  int end = INT32_MAX;
#pragma unroll 1
  for (int first = by_query ? -((tile.first_row + first_row) % params.group) : 0; first < kWarpRows;
       first += kAtOnce * stride) {
    uint4 words[kAtOnce][kMaskWords];
    int places[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int index = first_row + clamped(first + n * stride, 0, kWarpRows - 1);
      const PackedRow row = tile.row(params, index);
      const uint8_t* bytes = mask.row<const uint8_t>(tile.batch, row.query, row.head);
      const int aligned = key - static_cast<int>(reinterpret_cast<uintptr_t>(bytes + key) % 16);
      end = lesser(end, aligned + kMaskKeys);
      places[n] = aligned + 16 * lane_index();
#pragma unroll
      for (int w = 0; w < kMaskWords; ++w) {
        const int place = places[n] + 16 * kLanes * w;
        const bool inside = place >= 0 && place + 16 <= k_len;
        words[n][w] = inside ? __ldg(reinterpret_cast<const uint4*>(bytes + place)) : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kMaskWords; ++i) {
      const uint4 x = words[i / kMaskWords][i % kMaskWords];
      if ((x.x & x.y & x.z & x.w & kTrue) != kTrue)
        end = lesser(end, places[i / kMaskWords] + 16 * kLanes * (i % kMaskWords));
    }
  }
  return min_of_lanes(end);
}

// Likewise up to the job's end. A mask over drafts is open up to the drafts.
FA_DEVICE int open_mask_end(const ChunkParams& params, const ChunkTile& tile, int first_row,
                            int key) {
  if (params.a.mask.channel_stride != 1) return key;
  const int last = uniform(tile.blocks.end) * params.block_keys;
#pragma unroll 1
  for (;;) {
    const int end = open_words_end(params, tile, first_row, key);
    if (end <= key + kMaskKeys - 16 || end >= last) return end;
    key = end;
  }
}

// The end of the "plain" keys from `key` on, whose scores no option but the softcap changes.
FA_DEVICE int plain_keys_end(const ChunkParams& params, const ChunkTile& tile, int first_row,
                             int key) {
  const Attention& a = params.a;
  const Sequence& s = tile.sequence;
  if (a.alibi || a.bias.data != nullptr) return key;
  const int shared_end = key >= s.keys_of(s.q_len - 1).begin ? s.k_len - s.q_len : key;
  const int end = uniform(tile.branches() ? shared_end : INT32_MAX);
  return a.mask.data == nullptr ? end : lesser(end, open_mask_end(params, tile, first_row, key));
}

// Keeps in row r the keys before the drafts, the query's ancestors and itself, as far as the band
// at its depth leaves them.
template <int kColumns>
FA_DEVICE void keep_ancestors(Fragment<kColumns>& scores, int r, const Tree& tree,
                              const Sequence& s, int query, int key) {
  const int drafts = s.k_len - s.q_len;
  int depth = tree.depth_of(query);
  const int begin = s.keys_of(depth).begin;
  uint32_t kept = 0;
  int draft = query;
  for (; draft >= tree.trunk; draft = tree.parent_of(draft), --depth) {
    const int column = drafts + draft - key;
    if (drafts + depth >= begin) kept |= scores.bits_of({column, column + 1});
  }
  __syncwarp();
  kept |= scores.bits_of({begin - key, drafts + draft + 1 - key});
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    if ((kept & (1U << i)) == 0) scores.at(r, i) = -kInfinity;
  }
}

// Turns Q K^T of the rows from `first_row` on into scores in natural units. The caller masks the
// band afterwards. `plain_end` keeps the tile's last plain_keys_end, or is 0.
template <Type kType, int kColumns>
FA_DEVICE void make_chunk_scores(Fragment<kColumns>& scores, const ChunkParams& params,
                                 const ChunkTile& tile, int first_row, int key, int& plain_end) {
  const Attention& a = params.a;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (a.softcap > 0) {
      scale_and_cap<Units::kNatural>(scores, r, a.scale, a.softcap);
    } else {
      scores.scale_row(r, a.scale);
    }
  }
  if (key + kColumns <= plain_end) return;
  plain_end = plain_keys_end(params, tile, first_row, key);
  if (key + kColumns <= plain_end) return;

  const Sequence& s = tile.sequence;
  const PackedRow rows[] = {tile.row(params, first_row + fragment_row(0)),
                            tile.row(params, first_row + fragment_row(1))};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (a.alibi)
      Alibi::of<Units::kNatural>(a, s, rows[r].query, rows[r].head).apply(scores, r, key);
  }
  const auto place = [&](int r) {
    return RowPlace{tile.batch, rows[r].head, rows[r].query, key,
                    tile.keys_of_row<true>(params, first_row + fragment_row(r))};
  };
  apply_tables<kType>(a, combine_with<Across::kKeys>(scores, place));

  if (uniform(tile.branches()) == 0) return;
  const Tree tree = tree_of(a.parents, tile.batch, s.q_start, tile.trunk);
#pragma unroll
  for (int r = 0; r < 2; ++r) keep_ancestors(scores, r, tree, s, rows[r].query, key);
}

}  // namespace flashattn::gpu::nvidia
