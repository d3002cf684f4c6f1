// The probabilities of one block of query rows, from their scores and the lse that forward wrote.
#pragma once

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/operands.h"
#include "cpu/kernel/panel.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/walk.h"

namespace flashattn::cpu::FA_TARGET {

// scores = K * Q^T, for some keys of the tile.
__attribute__((noinline)) inline void multiply_keys(const Attention& a,
                                                    const KeyTile<Fp32Operands>& tile, Range keys,
                                                    const Panel& panel, Lanes* scores,
                                                    Prefetcher& prefetcher) {
  multiply<Fp32Operands, kPanelVectors>(
      tile.keys_from(keys.begin), keys.size(), panel.queries, a.head_size, prefetcher,
      [&](int key, int v, Floats score) FA_INLINE_LAMBDA { scores[key].vector[v] = score; });
}

struct ProbsPanel : Panel {
  KnownSoftmax softmax;

  FA_INLINE float lse_of(const Attention& a, int row) const {
    return number_of(a.lse, batch, token[row], head[row]);
  }

  void read_lse(const Attention& a) {
    softmax.reset(softmax_scale(a));
    for (int row = 0; row < rows; ++row) softmax.set(row, lse_of(a, row));
  }

  // Turns products into scores, which are minus infinity where a key is hidden.
  FA_INLINE void score(const Attention& a, Range keys, const Lanes* terms, Lanes* scores) const {
    if (adjusts_scores(a)) adjust(a, keys, terms, scores);
    if (mask.hides_some(keys)) mask.apply<kPanelVectors>(keys, scores);
  }

  void write_probs(const Attention& a, Range keys, Lanes* scores) const {
    // The probabilities of hidden keys are +0, whatever dropout says.
    Integers shown[kTileKeys][kPanelVectors];
    for (int i = 0; i < keys.size(); ++i) {
      for (int v = 0; v < kPanelVectors; ++v) shown[i][v] = scores[i].vector[v] != -kInfinity;
    }
    softmax.apply(scores, keys.size());
    if (a.dropout) mark_dropped(a, keys, scores);

    const ptrdiff_t pitch = round_up(keys.size(), kLanes);
    alignas(64) float by_row[kLanes * kTileKeys];
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      for (int i = 0; i < keys.size(); ++i) {
        scores[i].vector[v] = shown[i][v] ? scores[i].vector[v] : Floats{};
      }
      from_lanes(by_row, pitch, scores, v);
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        const Strip whole = row_of(a.probs, batch, query_of(row), head[row], keys.end);
        write_row(from_element(whole, keys.begin), by_row + (row - first) * pitch);
      }
    }
  }
};

inline void probs(const Attention& a, const Block& block, const ForwardLayout& layout,
                  float* scratch) {
  ProbsPanel panels[kMaxBlockRows / kPanelRows];
  int count = 0;
  const auto open = [&](const Block& rows) {
    count = ceil_div(rows.rows, kPanelRows);
    for (int i = 0, first = 0; i < count; ++i, first += kPanelRows) {
      panels[i].assign(a, rows, first,
                       lanes_at(scratch + layout.queries + first * layout.head_size));
      panels[i].read_queries<Fp32Operands>(a, scratch + layout.staging);
      panels[i].read_lse(a);
    }
  };

  Lanes* const scores = lanes_at(scratch + layout.scores);
  Lanes* const terms = lanes_at(scratch + layout.terms);
  const KeySource source(a, block);
  KeyTile<Fp32Operands> tile(a, layout, scratch);
  Prefetcher prefetcher;
  const auto write_tile = [&](Range fetched) {
    tile.fetch(source, fetched);
    for (int i = 0; i < count; ++i) {
      const ProbsPanel& panel = panels[i];
      const Range keys = overlap(panel.mask.keys(), fetched);
      if (keys.size() == 0 || (has_terms(a) && !panel.gather_terms(a, keys, terms))) continue;
      multiply_keys(a, tile, keys, panel, scores, prefetcher);
      panel.score(a, keys, terms, scores);
      panel.write_probs(a, keys, scores);
    }
  };

  if (a.kept) {
    for (Regrouping walk(a, block); walk.advance();) {
      if (walk.has_new_rows()) open(walk.keepers());
      write_tile(walk.tile());
    }
    return;
  }
  open(block);
  const Range wanted = keys_of_block(a, block);
  const Range visible = block.sequence.keys_of_any({0, block.sequence.q_len});
  for (int key = in_steps(wanted, kTileKeys, visible).begin; key < wanted.end; key += kTileKeys) {
    write_tile(overlap({key, key + kTileKeys}, wanted));
  }
}

}  // namespace flashattn::cpu::FA_TARGET
