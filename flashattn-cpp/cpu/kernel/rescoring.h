// Recomputes the scores of a block of query rows, after forward.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/tiles.h"
#include "cpu/kernel/walk.h"

namespace flashattn::cpu::FA_TARGET {

// scores = K * Q^T, for some keys of the tile.
template <class Operands, class Tile>
__attribute__((noinline)) void multiply_keys(const Attention& a, const Tile& tile, Range keys,
                                             const Panel& panel, Lanes* scores,
                                             Prefetcher& prefetcher) {
  multiply<Operands, kPanelVectors>(tile.keys_from(keys.begin), keys.size(), panel.queries,
                                    ceil_div(a.head_size, Operands::kPerWord), prefetcher,
                                    store_to(scores));
}

struct Rescoring {
  const Attention& a;
  const Block& block;
  const ScratchLayout& layout;
  float* scratch;
  float* queries;  // room for the block's
  Lanes* scores;   // room for one panel and tile

  // Fills in `scores` and calls visit(panel, keys), for each tile and each panel that sees some of
  // it and has a `wanted` row.
  template <class Wanted, class Visit>
  void run(const Wanted& wanted, const Visit& visit) const {
    Panel panels[kMaxBlockRows / kPanelRows];
    int count = 0;
    const auto open = [&](const Block& rows) {
      count = 0;
      for (int first = 0; first < rows.rows; first += kPanelRows) {
        Panel& panel = panels[count];
        panel.assign(a, rows, first, lanes_at(queries + first * layout.head_size));
        bool is_wanted = false;
        for (int row = 0; row < panel.rows; ++row) is_wanted |= wanted(panel.place[row]);
        if (!is_wanted) continue;
        panel.read_queries<Fp32Operands>(a, scratch + layout.staging);
        ++count;
      }
    };

    Lanes* const terms = lanes_at(scratch + layout.terms);
    const KeySource source(a, block);
    KeyTile<Fp32Operands> tile(a, layout, scratch);
    Prefetcher prefetcher;
    const auto score_tile = [&](Range fetched) {
      tile.fetch(source, fetched);
      for (int i = 0; i < count; ++i) {
        const Panel& panel = panels[i];
        const Range keys = panel.mask.keys_among(fetched);
        if (keys.size() == 0 || !panel.gather_terms(a, keys, terms)) continue;
        multiply_keys<Fp32Operands>(a, tile, keys, panel, scores, prefetcher);
        panel.score(a, keys, terms, scores);
        visit(panel, keys);
      }
    };

    if (a.kept) {
      for (Regrouping walk(a, block); walk.advance();) {
        if (walk.has_new_rows()) open(walk.keepers());
        score_tile(walk.tile());
      }
      return;
    }
    open(block);
    const Range visible = block.sequence.keys_of_any({0, block.sequence.q_len});
    for (Range keys = next_tile(panels, count, visible.begin, visible, 1); keys.size() > 0;
         keys = next_tile(panels, count, keys.end, visible, 1)) {
      score_tile(keys);
    }
  }
};

}  // namespace flashattn::cpu::FA_TARGET
