// Backward for one block of query rows. See docs/kernels/cpu.md.
#pragma once

#include "cpu/kernel/bias_gradient.h"
#include "cpu/kernel/key_gradients.h"

namespace flashattn::cpu::FA_TARGET {

// dQ^T += K^T * dS^T
template <class Operands>
FA_INLINE void add_to_queries(const Attention& a, const BackwardTile<Operands>& tile, Range keys,
                              const Lanes* d_scores, Lanes* d_queries, Prefetcher& prefetcher) {
  int words = keys.size();
  [[maybe_unused]] Lanes pairs[kTileKeys / 2];
  if constexpr (Operands::kPerWord == 2) {
    words = 0;
    int key = 0;
    if (!tile.starts_pair(keys.begin)) pairs[words++] = paired<Operands>({}, d_scores[key++]);
    for (; key + 1 < keys.size(); key += 2) {
      pairs[words++] = paired<Operands>(d_scores[key], d_scores[key + 1]);
    }
    if (key < keys.size()) pairs[words++] = paired<Operands>(d_scores[key], {});
    d_scores = pairs;
  }
  multiply<Operands, kPanelVectors>(tile.key_columns_from(keys.begin), a.head_size, d_scores, words,
                                    prefetcher, add_to(d_queries));
}

// One panel against some keys of the tile. Adds to dQ, and leaves P after dropout in `weights` and
// dS in `d_scores`, their rows packed as Operands. Dropout's gain and the scale are applied later.
// If `keeps_terms`, it replaces the terms by their gradients.
template <class Operands>
__attribute__((noinline)) void differentiate(const Attention& a, const BackwardTile<Operands>& tile,
                                             Range keys, const BackwardPanel& panel, Lanes* terms,
                                             bool keeps_terms, Lanes* weights, Lanes* d_scores,
                                             Prefetcher& prefetcher) {
  const int count = keys.size();

  // P^T = e^(K * Q^T - lse)
  multiply_keys<Operands>(a, tile, keys, panel, weights, prefetcher);
  const bool capped = a.softcap != 0;
  if (capped) {
    const ScoreRule rule(a);
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        d_scores[key].vector[v] = rule.cap_derivative(weights[key].vector[v]);
      }
    }
  }
  panel.score(a, keys, terms, weights);
  panel.softmax.apply(weights, count);
  if (a.dropout) panel.mark_dropped(a, keys, weights);

  // dS^T = P^T . (V * dO^T - delta)
  const auto multiply_values = [&](const auto& consume) FA_INLINE_LAMBDA {
    multiply<Operands, kPanelVectors>(tile.value_rows_from(keys.begin), count, panel.d_outputs,
                                      ceil_div(a.value_size, Operands::kPerWord), prefetcher,
                                      consume);
  };
  if (capped || a.dropout || keeps_terms) {
    multiply_values([&](int key, int v, Floats d_weight) FA_INLINE_LAMBDA {
      Floats& weight = weights[key].vector[v];
      Floats& d_score = d_scores[key].vector[v];
      const Integers dropped = cast<Integers>(weight) < 0;
      const Floats d_kept = dropped ? Floats{} : d_weight * a.dropout.gain;
      const Floats d_capped = absolute(weight) * (d_kept - panel.delta.vector[v]);
      if (keeps_terms) terms[key].vector[v] = d_capped;
      d_score = capped ? d_score * d_capped : d_capped;
      weight = dropped ? Floats{} : weight;
    });
  } else {
    multiply_values([&](int key, int v, Floats d_weight) FA_INLINE_LAMBDA {
      d_scores[key].vector[v] = weights[key].vector[v] * (d_weight - panel.delta.vector[v]);
    });
  }

  add_to_queries<Operands>(a, tile, keys, d_scores, panel.d_queries, prefetcher);
  for (int key = 0; Operands::kPerWord == 2 && key < count; ++key) {
    weights[key].vector[0] = Operands::pack_weights(weights[key].vector);
    d_scores[key].vector[0] = Operands::pack_weights(d_scores[key].vector);
  }
}

template <class Operands>
class BackwardPass {
 public:
  BackwardPass(const Backward& b, BackwardBlock& block, const BackwardLayout& layout,
               const Normalisers& normalisers, float* scratch)
      : b_(b),
        a_(b.a),
        block_(block),
        layout_(layout),
        scratch_(scratch),
        source_(a_, block),
        tile_(b.a, layout, scratch),
        dk_(b.dk, a_.head_size, a_.scale, scratch + layout.d_keys, layout.key_pitch, 0, layout,
            block),
        dv_(b.dv, a_.value_size, a_.dropout.gain, scratch + layout.d_values, layout.value_pitch,
            layout.head_size, layout, block),
        d_bias_(b, scratch + layout.d_bias),
        weights_(lanes_at(scratch + layout.weights)),
        d_scores_(lanes_at(scratch + layout.d_scores)),
        terms_(lanes_at(scratch + layout.terms)),
        staging_(scratch + layout.staging),
        parked_(scratch + layout.parked),
        normalisers_(normalisers) {}

  // A block without keys runs one empty tile, so that its panels still open and close.
  void run() {
    assign_panels(block_);
    int key = block_.keys.begin;
    ahead_ = next_tile(panels_, count_, key, block_.keys, 1);
    for (opens_ = true; !closes_; opens_ = false) {
      const Range keys = ahead_;
      Range tile{key, key};
      if (keys.size() > 0) {
        tile = in_steps(keys, kTileKeys, block_.keys);
        ahead_ = next_tile(panels_, count_, tile.end, block_.keys, 1);
      }
      closes_ = ahead_.size() == 0;
      skip({key, tile.begin});
      add_tile(tile, keys);
      key = tile.end;
    }
    end(key);
  }

  // Block-sparse: at each tile, the panels hold just the rows that keep it.
  void run_kept() {
    __builtin_memset(parked_, 0, sizeof(float) * block_.rows * layout_.head_size);
    int key = block_.keys.begin;
    for (Regrouping walk(a_, block_); walk.advance(); key = walk.tile().end) {
      skip({key, walk.tile().begin});
      opens_ = walk.has_new_rows();
      if (opens_) assign_panels(walk.keepers());
      ahead_ = walk.ahead();
      add_tile(walk.tile(), walk.tile());
    }
    end(key);

    assign_panels(block_);
    for (int i = 0; i < count_; ++i) {
      open(panels_[i]);
      panels_[i].close(b_, staging_);
    }
  }

 private:
  static constexpr int kTilePanels = kQueryTileRows / kPanelRows;
  static constexpr int kAllKeys = INT32_MAX;

  // First parks the rows that the panels held.
  void assign_panels(const Block& rows) {
    for (int i = 0; i < count_; ++i)
      panels_[i].park(panels_[i].d_queries, parked_, layout_.head_size);
    count_ = ceil_div(rows.rows, kPanelRows);
    for (int i = 0; i < count_; ++i) panels_[i].assign(a_, rows, i * kPanelRows, layout_, scratch_);
  }

  void open(BackwardPanel& panel) {
    panel.open(b_, normalisers_, block_.sink_terms, staging_);
    if constexpr (Operands::kPerWord == 2) panel.pair_up<Operands>(a_);
    if (a_.kept) panel.unpark(panel.d_queries, parked_, layout_.head_size);
  }

  // The panels see none of the tile but `keys`.
  void add_tile(Range tile, Range keys) {
    if (!fetch_seen(a_, panels_, count_, source_, keys, tile_)) keys = {0, 0};
    dk_.start(tile);
    dv_.start(tile);
    for (int i = 0; i < count_; i += kTilePanels) {
      add_query_tile(tile, keys, {i, lesser(i + kTilePanels, count_)});
    }
    block_.await_turn(tile);
    dk_.finish();
    dv_.finish();
    block_.end_turn(tile);
    if (!d_bias_) return;
    // If one element is the sum of a whole row, all keys are one turn.
    const bool by_key = b_.d_bias.keys > 1;
    block_.await_bias_turn(by_key ? tile.end : kAllKeys);
    for (int i = 0; i < count_; ++i) d_bias_.add(i, panels_[i]);
    if (by_key) block_.end_bias_turn(tile.end);
  }

  // Takes the block's turns at tiles that none of its rows sees. Only the first and the last block
  // of a tile have work there.
  void skip(Range keys) {
    while (keys.size() > 0) {
      Range tile = overlap(keys, overlap(block_.earlier_keys, block_.later_keys));
      if (!tile.contains(keys.begin)) {
        tile = a_.kept ? kept_tile_at(keys.begin, keys)
                       : in_steps({keys.begin, keys.begin + 1}, kTileKeys, keys);
      }
      block_.await_turn(tile);
      dk_.skip(tile);
      dv_.skip(tile);
      block_.end_turn(tile);
      keys.begin = tile.end;
    }
  }

  // Takes all turns from `key` on.
  void end(int key) {
    skip({key, block_.keys.end});
    block_.await_bias_turn(kAllKeys);
    block_.end_bias_turn(kAllKeys);
  }

  void add_query_tile(Range tile, Range fetched, Range panels) {
    const BackwardPanel& first = panels_[panels.begin];
    Range keys{0, 0};
    for (int i = panels.begin; i < panels.end; ++i) {
      keys = hull_of(keys, panels_[i].mask.keys_among(fetched));
    }
    bool is_seen = false;
    for (int i = panels.begin; i < panels.end; ++i) {
      // Panels open on the first tile and close on the last, overlapping that I/O with products.
      BackwardPanel& panel = panels_[i];
      if (opens_) open(panel);
      prefetch(tile, i);
      is_seen |= add_panel(i, keys, ptrdiff_t{i - panels.begin} * kPanelEntries);
      prefetcher_.finish();
      if (closes_) panel.close(b_, staging_);
    }
    if (!is_seen) return;
    // dV += P^T * dO and dK += dS^T * Q
    dv_.add<Operands>(weights_, keys, first.d_output_rows, panels.size(), prefetcher_);
    dk_.add<Operands>(d_scores_, keys, first.query_rows, panels.size(), prefetcher_);
  }

  // Writes the panel's P and dS for all keys of its query tile. Returns whether it sees any.
  bool add_panel(int index, Range all_keys, ptrdiff_t first_entry) {
    const BackwardPanel& panel = panels_[index];
    Lanes* const weights = weights_ + first_entry;
    Lanes* const d_scores = d_scores_ + first_entry;
    const Range keys = panel.mask.keys_among(all_keys);
    const bool sees = keys.size() > 0 && panel.gather_terms(a_, keys, terms_);
    Range seen{0, 0};
    if (sees) {
      seen = {keys.begin - all_keys.begin, keys.end - all_keys.begin};
      differentiate<Operands>(a_, tile_, keys, panel, terms_, static_cast<bool>(d_bias_),
                              weights + seen.begin, d_scores + seen.begin, prefetcher_);
      if (d_bias_) d_bias_.keep(index, panel, keys, terms_);
    }
    for (int i = 0; i < seen.begin; ++i) weights[i] = d_scores[i] = {};
    for (int i = seen.end; i < all_keys.size(); ++i) weights[i] = d_scores[i] = {};
    return sees;
  }

  // Panel i prefetches the next panel's rows, and its part of the next keys.
  void prefetch(Range tile, int i) {
    if (opens_ && i + 1 < count_) panels_[i + 1].prefetch_inputs(b_, prefetcher_);
    if (closes_) panels_[i].prefetch(b_.dq, a_.head_size, prefetcher_);
    source_.prefetch(prefetch_part(ahead_, i, count_), prefetcher_);
    dk_.prefetch(prefetch_part(tile, i, count_), prefetcher_);
    dv_.prefetch(prefetch_part(tile, i, count_), prefetcher_);
  }

  BackwardPanel panels_[kMaxBlockRows / kPanelRows];
  const Backward& b_;
  const Attention& a_;
  BackwardBlock& block_;
  const BackwardLayout& layout_;
  float* scratch_;
  int count_ = 0;  // of panels
  // Whether the panels open and close on this tile, and the keys of the next.
  bool opens_ = false;
  bool closes_ = false;
  Range ahead_{};
  KeySource source_;
  BackwardTile<Operands> tile_;
  KeyGradient dk_;
  KeyGradient dv_;
  BiasGradient d_bias_;
  Lanes* weights_;
  Lanes* d_scores_;
  Lanes* terms_;
  float* staging_;
  float* parked_;
  const Normalisers& normalisers_;
  Prefetcher prefetcher_;
};

inline void backward(const Backward& b, BackwardBlock& block, const BackwardLayout& layout,
                     float* scratch) {
  const Normalisers normalisers(
      {b.a, block, layout, scratch, scratch + layout.panels, lanes_at(scratch + layout.weights)},
      b.has_merged_lse ? Normalisers::Keys::kMore : Normalisers::Keys::kPerhapsMore);
  const auto run = [&](auto operands) {
    BackwardPass<decltype(operands)> pass(b, block, layout, normalisers, scratch);
    if (b.a.kept) return pass.run_kept();
    pass.run();
  };
  if (normalisers.has_coarse_rows()) return run(Fp32Operands{});
  with_operands(b.a, run);
}

}  // namespace flashattn::cpu::FA_TARGET
