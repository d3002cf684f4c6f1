// The options of chunks, on 16 rows of a tile: the score modifiers, and trees of drafts.
#pragma once

#include "common/tree.h"
#include "gpu/nvidia/chunk/tile.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/shown.cuh"

namespace flashattn::gpu::nvidia {

// How far from `key` on the survey has found the tables to change no score of up to 64 rows.
// A mask over drafts changes none up to the drafts.
FA_DEVICE int unchanged_keys_end(const ChunkParams& params, const ChunkTile& tile, Range rows,
                                 int key) {
  const Attention& a = params.a;
  if (a.ranges || a.tables_differ_by_head()) return key;
  const int queries[] = {tile.row(params, rows.begin).query, tile.row(params, rows.end - 1).query};
  const int end = uniform(lesser(tile.blocks.end * params.block_keys, tile.sequence.k_len));
#pragma unroll 1
  for (int first = key / Survey::kCell * Survey::kCell; first < end;
       first += kLanes * Survey::kCell) {
    const int own = lesser(first + lane_index() * Survey::kCell, end - 1);
    uint32_t findings = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Rows& cells = i < 2 ? a.survey.mask_cells : a.survey.bias_cells;
      if (cells.data != nullptr)
        findings |= Survey::cell(cells, tile.batch, 0, queries[i % 2], own);
    }
    const uint32_t changed = ballot((findings & Survey::kChanged) != 0);
    if (changed != 0) return first + lowest_one(changed) * Survey::kCell;
  }
  return INT32_MAX;
}

// The end of the "plain" keys from `key` on, whose scores no option but the softcap changes.
FA_DEVICE int plain_keys_end(const ChunkParams& params, const ChunkTile& tile, Range rows,
                             int key) {
  const Attention& a = params.a;
  const Sequence& s = tile.sequence;
  if (uniform(s.k_len) == 0) return INT32_MAX;
  if (a.alibi) return key;
  const int shared_end = key >= s.keys_of(s.q_len - 1).begin ? s.k_len - s.q_len : key;
  const int end = uniform(tile.branches() ? shared_end : INT32_MAX);
  return a.survey ? lesser(end, unchanged_keys_end(params, tile, rows, key)) : end;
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

template <int kTeamRows>
FA_DEVICE Range team_of(int row) {
  return {row / kTeamRows * kTeamRows, (row / kTeamRows + 1) * kTeamRows};
}

// Turns Q K^T of the rows from `first_row` on into scores in natural units. The caller masks the
// band afterwards. `plain_end` keeps the last plain_keys_end of the kTeamRows that take their
// steps together, or is 0.
template <Type kType, int kTeamRows = kWarpRows, int kColumns>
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
  plain_end = plain_keys_end(params, tile, team_of<kTeamRows>(first_row), key);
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
  if (a.survey) {
    ShownKeys<kColumns> shown;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      shown.read_row(r, a, TableRows::of(a, s, tile.batch, rows[r].head), rows[r].query, key);
    apply_bias<kType>(a, combine_with<Across::kKeys>(scores, place));
    shown.hide_others(scores);
  }

  if (uniform(tile.branches()) == 0) return;
  const Tree tree = tree_of(a.parents, tile.batch, s.q_start, tile.trunk);
#pragma unroll
  for (int r = 0; r < 2; ++r) keep_ancestors(scores, r, tree, s, rows[r].query, key);
}

}  // namespace flashattn::gpu::nvidia
