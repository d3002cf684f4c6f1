// The probabilities of one block of query rows, from their scores and the lse that forward wrote.
#pragma once

#include "cpu/kernel/normalisers.h"

namespace flashattn::cpu::FA_TARGET {

inline void write_probs(const Attention& a, const Panel& panel, const KnownSoftmax& softmax,
                        Range keys, Lanes* scores) {
  // The probabilities of hidden keys are +0, whatever dropout says.
  Integers shown[kTileKeys][kPanelVectors];
  for (int i = 0; i < keys.size(); ++i) {
    for (int v = 0; v < kPanelVectors; ++v) shown[i][v] = scores[i].vector[v] != -kInfinity;
  }
  softmax.apply(scores, keys.size());
  if (a.dropout) panel.mark_dropped(a, keys, scores);

  const ptrdiff_t pitch = round_up(keys.size(), kLanes);
  alignas(64) float by_row[kLanes * kTileKeys];
  for (int first = 0, v = 0; first < panel.rows; first += kLanes, ++v) {
    for (int i = 0; i < keys.size(); ++i) {
      scores[i].vector[v] = shown[i][v] ? scores[i].vector[v] : Floats{};
    }
    from_lanes(by_row, pitch, scores, v);
    for (int row = first; row < lesser(first + kLanes, panel.rows); ++row) {
      const Slice whole =
          row_of(a.probs, panel.batch, panel.query_of(row), panel.head[row], keys.end);
      write_row(from_element(whole, keys.begin), by_row + (row - first) * pitch);
    }
  }
}

inline void probs(const Attention& a, const Block& block, const ForwardLayout& layout,
                  float* scratch) {
  Lanes* const scores = lanes_at(scratch + layout.scores);
  const Rescoring rescoring{a, block, layout, scratch, scratch + layout.queries, scores};
  const Normalisers normalisers(rescoring, Normalisers::Keys::kOwn);
  rescoring.run([](int /*place*/) { return true; },
                [&](const Panel& panel, Range keys) {
                  write_probs(a, panel, normalisers.softmax_of(panel), keys, scores);
                });
}

}  // namespace flashattn::cpu::FA_TARGET
