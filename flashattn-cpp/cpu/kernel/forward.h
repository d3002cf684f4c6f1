// Forward attention for one block of query rows. See docs/kernels/cpu.md.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/tiles.h"
#include "cpu/kernel/walk.h"

namespace flashattn::cpu::FA_TARGET {

struct ForwardPanel : Panel {
  Softmax softmax;
  Lanes* outputs;  // O^T, not yet normalised: an entry for each channel

  FA_INLINE void assign(const Attention& a, const Block& block, int first,
                        const ForwardLayout& layout, float* scratch) {
    Panel::assign(a, block, first, lanes_at(scratch + layout.queries + first * layout.head_size));
    outputs = lanes_at(scratch + layout.outputs + first * layout.value_size);
    softmax.reset(softmax_scale(a));
  }

  // Reads the queries and clears the outputs.
  template <class Operands>
  void open(const Attention& a, float* staging) {
    read_queries<Operands>(a, staging);
    for (int v = 0; v * kLanes < rows; ++v) {
      for (int c = 0; c < a.value_size; ++c) outputs[c].vector[v] = Floats{};
    }
  }

  FA_INLINE void rescale(int channels, int v, Floats factor) const {
    if (!any(factor != 1)) return;
    Lanes* const sums = outputs;
#pragma GCC unroll 4
    for (int c = 0; c < channels; ++c) sums[c].vector[v] *= factor;
  }

  // The epilogue.
  void close(const Attention& a, float* staging) const {
    const Rows out = a.out;
    const int value_size = a.value_size;
    const ptrdiff_t pitch = round_up(value_size, kLanes);
    const bool finishes = needs_finish(a);
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      softmax.normalise(outputs, value_size, v);
      from_lanes(staging, pitch, outputs, v);
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        float* const means = staging + (row - first) * pitch;
        if (finishes) finish_row(a, batch, token[row], head[row], softmax.totals(row), means);
        write_row(row_in(out, row, value_size), means);
      }
    }
  }

  template <class Operands>
  __attribute__((noinline)) void drop(const Attention& a, Range keys, Lanes* weights) const {
    for_each_drop(a, keys, [&](int i, int v, Words dropped) FA_INLINE_LAMBDA {
      Floats& word = weights[i / Operands::kPerWord].vector[v];
      word = cast<Floats>(cast<Words>(word) & ~(dropped & Operands::bits_of_weight(i)));
    });
  }
};

// One step of the main loop: some keys of the tile, for a panel's first kVectors vectors.
template <class Operands, int kVectors>
__attribute__((noinline)) void attend(const Attention& a, const KeyTile<Operands>& tile, Range keys,
                                      ForwardPanel& panel, Lanes* scores, Lanes* terms,
                                      Prefetcher& prefetcher) {
  if (!panel.gather_terms(a, keys, terms)) return;
  const int count = keys.size();

  // S^T = K * Q^T
  const auto multiply_keys = [&](const auto& consume) FA_INLINE_LAMBDA {
    multiply<Operands, kVectors>(tile.keys_from(keys.begin), count, panel.queries,
                                 ceil_div(a.head_size, Operands::kPerWord), prefetcher, consume);
  };
  Lanes tile_max = lowest_lanes();
  if constexpr (Operands::kUsesTmm) {
    multiply_keys(store_to(scores));
  } else {
    multiply_keys([&](int key, int v, Floats score) FA_INLINE_LAMBDA {
      scores[key].vector[v] = score;
      tile_max.vector[v] = maximum(tile_max.vector[v], score);
    });
  }
  const bool changed = panel.score<kVectors>(a, keys, terms, scores);
  if (Operands::kUsesTmm || changed) tile_max = max_of<kVectors>(scores, count);

  const Lanes rescale = panel.softmax.advance<Operands, kVectors>(scores, count, tile_max);
  if (a.dropout) panel.drop<Operands>(a, keys, scores);

  // O^T = O^T * rescale + V^T * P^T
  const auto multiply_values = [&](const auto& consume) FA_INLINE_LAMBDA {
    multiply<Operands, kVectors>(tile.values_from(keys.begin), a.value_size, scores,
                                 ceil_div(count, Operands::kPerWord), prefetcher, consume);
  };
  Lanes* const outputs = panel.outputs;
  if constexpr (Operands::kUsesTmm) {
    for (int v = 0; v < kVectors; ++v) panel.rescale(a.value_size, v, rescale.vector[v]);
    multiply_values(add_to(outputs));
  } else {
    multiply_values([&](int channel, int v, Floats sum) FA_INLINE_LAMBDA {
      Floats& output = outputs[channel].vector[v];
      output = multiply_add(output, rescale.vector[v], sum);
    });
  }
}

// Likewise for all of its rows, and the keys that they see among `fetched`, in whole steps of
// those.
template <class Operands>
FA_INLINE void attend_all(const Attention& a, const KeyTile<Operands>& tile, Range fetched,
                          int step, ForwardPanel& panel, Lanes* scores, Lanes* terms,
                          Prefetcher& prefetcher) {
  Range keys = panel.mask.keys_among(fetched);
  if (keys.size() > 0) keys = in_steps(keys, step, fetched);
  if (keys.size() > 0 && panel.rows > kLanes) {
    attend<Operands, kPanelVectors>(a, tile, keys, panel, scores, terms, prefetcher);
  } else if (keys.size() > 0) {
    attend<Operands, 1>(a, tile, keys, panel, scores, terms, prefetcher);
  }
  prefetcher.finish();
}

// They begin where the block is likely to.
FA_INLINE Range first_keys_of(const Attention& a, const Block& block) {
  if (block.tables == nullptr) return keys_of_block(a, block);
  const int query = queries_of_block(a, block).begin;
  return block.tables->span_of(block.batch, block.sequence, {query, query + 1});
}

template <class Operands>
void forward_block(const Attention& a, const Block& block, const Block* next,
                   const ForwardLayout& layout, float* scratch) {
  ForwardPanel panels[kMaxBlockRows / kPanelRows];
  const int count = ceil_div(block.rows, kPanelRows);
  for (int i = 0; i < count; ++i) panels[i].assign(a, block, i * kPanelRows, layout, scratch);
  Lanes* const scores = lanes_at(scratch + layout.scores);
  Lanes* const terms = lanes_at(scratch + layout.terms);
  float* const staging = scratch + layout.staging;

  const Range visible = block.sequence.keys_of_any({0, block.sequence.q_len});
  const auto tile_from = [&](int key) {
    return next_tile(panels, count, key, visible, Operands::kPerWord);
  };

  KeySource source(a, block);
  KeyTile<Operands> tile(a, layout, scratch);
  Prefetcher prefetcher;
  Range ahead = tile_from(visible.begin);
  for (bool first = true, last = false; !last; first = false) {
    const Range keys = ahead;
    const bool is_seen = fetch_seen(a, panels, count, source, keys, tile);
    // The keys that this thread needs next, to prefetch.
    if (keys.size() > 0) ahead = tile_from(keys.end);
    last = ahead.size() == 0;
    if (last && next != nullptr && count > 1) {
      source = KeySource(a, *next);
      ahead = first_keys_of(a, *next);
    }
    for (int i = 0; i < count; ++i) {
      // Panels open on the first tile and close on the last, overlapping that I/O with products.
      ForwardPanel& panel = panels[i];
      if (first) panel.open<Operands>(a, staging);
      if (first && i + 1 < count) panels[i + 1].prefetch(a.q, a.head_size, prefetcher);
      if (last && count > 1) panel.prefetch(a.out, a.value_size, prefetcher);
      source.prefetch(prefetch_part(ahead, i, count), prefetcher);

      attend_all(a, tile, is_seen ? keys : Range{0, 0}, Operands::kPerWord, panel, scores, terms,
                 prefetcher);
      if (last) panel.close(a, staging);
    }
  }
}

// Block-sparse: the outputs and softmax states of a block's rows while they are in no panel.
class ParkedRows {
 public:
  ParkedRows(const Block& block, const ForwardLayout& layout, float* scratch)
      : outputs_(scratch + layout.parked), pitch_(layout.value_size) {
    __builtin_memset(outputs_, 0, sizeof(float) * block.rows * pitch_);
    for (int row = 0; row < block.rows; ++row) states_[row] = {-kInfinity, 0};
  }

  void take_from(const ForwardPanel& panel) {
    panel.park(panel.outputs, outputs_, pitch_);
    for (int row = 0; row < panel.rows; ++row) states_[panel.place[row]] = panel.softmax.state(row);
  }

  void give_to(ForwardPanel& panel) const {
    panel.unpark(panel.outputs, outputs_, pitch_);
    for (int row = 0; row < panel.rows; ++row)
      panel.softmax.restore(row, states_[panel.place[row]]);
  }

 private:
  Softmax::State states_[kMaxBlockRows];
  float* outputs_;
  ptrdiff_t pitch_;
};

// Block-sparse forward: at each tile, the panels hold just the rows that keep it.
template <class Operands>
void forward_kept(const Attention& a, const Block& block, const ForwardLayout& layout,
                  float* scratch) {
  ForwardPanel panels[kMaxBlockRows / kPanelRows];
  int count = 0;
  ParkedRows parked(block, layout, scratch);
  const auto regroup = [&](const Block& rows) {
    for (int i = 0; i < count; ++i) parked.take_from(panels[i]);
    count = ceil_div(rows.rows, kPanelRows);
    for (int i = 0; i < count; ++i) panels[i].assign(a, rows, i * kPanelRows, layout, scratch);
  };
  Lanes* const scores = lanes_at(scratch + layout.scores);
  Lanes* const terms = lanes_at(scratch + layout.terms);
  float* const staging = scratch + layout.staging;

  const KeySource source(a, block);
  KeyTile<Operands> tile(a, layout, scratch);
  Prefetcher prefetcher;
  for (Regrouping walk(a, block); walk.advance();) {
    if (walk.has_new_rows()) regroup(walk.keepers());
    const bool is_seen = fetch_seen(a, panels, count, source, walk.tile(), tile);
    for (int i = 0; i < count; ++i) {
      ForwardPanel& panel = panels[i];
      if (walk.has_new_rows()) {
        panel.read_queries<Operands>(a, staging);
        parked.give_to(panel);
        if (i + 1 < count) panels[i + 1].prefetch(a.q, a.head_size, prefetcher);
      }
      source.prefetch(prefetch_part(walk.ahead(), i, count), prefetcher);
      // Whole steps keep a row's arithmetic independent of the other rows in its panel.
      attend_all(a, tile, is_seen ? walk.tile() : Range{0, 0}, Operands::kKeyStep, panel, scores,
                 terms, prefetcher);
    }
  }

  regroup(block);
  for (int i = 0; i < count; ++i) {
    parked.give_to(panels[i]);
    panels[i].close(a, staging);
  }
}

inline void forward(const Attention& a, const Block& block, const Block* next,
                    const ForwardLayout& layout, float* scratch) {
  with_operands(a, [&](auto operands) {
    using Operands = decltype(operands);
    if (a.kept) return forward_kept<Operands>(a, block, layout, scratch);
    forward_block<Operands>(a, block, next, layout, scratch);
  });
}

}  // namespace flashattn::cpu::FA_TARGET
