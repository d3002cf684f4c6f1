// Forward attention for one block of query rows. docs/cpu.md explains the schedule.
#pragma once

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/operands.h"
#include "cpu/kernel/panel.h"

namespace flashattn::cpu::FA_TARGET {

// Adds some keys of the tile to the first kVectors vectors of a panel.
template <class Operands, int kVectors>
__attribute__((noinline)) void attend(const Attention& a, const KeyTile<Operands>& tile, Range keys,
                                      Panel& panel, Lanes* scores, Prefetcher& prefetcher) {
  const int count = keys.size();

  // S^T = K * Q^T
  Lanes largest = lowest_lanes();
  multiply<Operands, kVectors>(tile.keys_from(keys.begin), count, panel.queries,
                               ceil_div(a.head_size, Operands::kPerWord), prefetcher,
                               [&](int key, int v, Floats score) FA_INLINE_LAMBDA {
                                 scores[key].vector[v] = score;
                                 largest.vector[v] = maximum(largest.vector[v], score);
                               });
  const bool adjusted = adjusts_scores(a);
  const bool masked = panel.mask.hides_some(keys);
  if (adjusted) panel.adjust(a, keys, kVectors, scores);
  if (masked) panel.mask.apply<kVectors>(keys, scores);
  if (adjusted || masked) largest = largest_of<kVectors>(scores, count);

  const Lanes decay = panel.softmax.advance<Operands, kVectors>(scores, count, largest);

  // O^T = O^T * decay + V^T * P^T
  Lanes* const outputs = panel.outputs;
  multiply<Operands, kVectors>(tile.values_from(keys.begin), a.value_size, scores,
                               ceil_div(count, Operands::kPerWord), prefetcher,
                               [&](int channel, int v, Floats sum) FA_INLINE_LAMBDA {
                                 Floats& output = outputs[channel].vector[v];
                                 output = multiply_add(output, decay.vector[v], sum);
                               });
}

FA_INLINE Range overlap(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// Widens `keys` to whole steps, which are counted from the start of `bounds` and stop at its end.
FA_INLINE Range in_steps(Range keys, int step, Range bounds) {
  return {keys.begin - (keys.begin - bounds.begin) % step,
          lesser(bounds.begin + round_up(keys.end - bounds.begin, step), bounds.end)};
}

FA_INLINE Range keys_of_block(const Attention& a, const Block& block) {
  const auto query = [&](int row) { return static_cast<int>((block.first_row + row) / a.group()); };
  return block.sequence.keys_of_any({query(0), query(block.rows - 1) + 1});
}

template <class Operands>
void forward_block(const Attention& a, const Block& block, const Block* next,
                   const ScratchLayout& layout, float* scratch) {
  Panel panels[kMaxBlockRows / kPanelRows];
  const int count = ceil_div(block.rows, kPanelRows);
  for (int i = 0; i < count; ++i) panels[i].assign(a, block, i * kPanelRows, layout, scratch);
  Lanes* const scores = lanes_at(scratch + layout.scores);
  float* const staging = scratch + layout.staging;

  // Tiles and words are counted from the sequence's first visible key rather than the block's, so
  // a panel does the same arithmetic whichever block it is part of.
  const Range visible = block.sequence.keys_of_any({0, block.sequence.q_len});
  const auto keys_of = [visible](const Panel& panel) {
    return in_steps(panel.mask.keys(), Operands::kPerWord, visible);
  };
  const Range wanted{keys_of(panels[0]).begin, keys_of(panels[count - 1]).end};
  const int start = in_steps(wanted, kTileKeys, visible).begin;

  KeySource source(a, block);
  KeyTile<Operands> tile(layout, scratch);
  Prefetcher prefetcher;
  const int share = ceil_div(kTileKeys, count);  // of the next tile, for each panel to prefetch
  bool last = false;
  for (int key = start; !last; key += kTileKeys) {
    const Range fetched = overlap({key, key + kTileKeys}, wanted);
    last = fetched.end == wanted.end;
    tile.fetch(source, fetched);
    // What to prefetch: the start of the keys that this thread needs next.
    Range ahead{fetched.end, wanted.end};
    if (last && next != nullptr && count > 1) {
      source = KeySource(a, *next);
      ahead = keys_of_block(a, *next);
    }
    for (int i = 0; i < count; ++i) {
      // Panels open on the first tile and close on the last, so the products hide their traffic.
      Panel& panel = panels[i];
      if (key == start) panel.open<Operands>(a, staging);
      if (key == start && i + 1 < count) panels[i + 1].prefetch(a.q, a.head_size, prefetcher);
      if (last && count > 1) panel.prefetch(a.out, a.value_size, prefetcher);
      const int first = ahead.begin + i * share;
      source.prefetch(overlap({first, first + share}, ahead), prefetcher);

      const Range keys = overlap(keys_of(panel), fetched);
      if (keys.size() > 0 && panel.rows > kLanes) {
        attend<Operands, kPanelVectors>(a, tile, keys, panel, scores, prefetcher);
      } else if (keys.size() > 0) {
        attend<Operands, 1>(a, tile, keys, panel, scores, prefetcher);
      }
      prefetcher.finish();
      if (last) panel.close(a, staging);
    }
  }
}

inline void forward(const Attention& a, const Block& block, const Block* next,
                    const ScratchLayout& layout, float* scratch) {
#if FA_BF16_DOT
  if (a.k.type == Type::kBf16 && a.v.type == Type::kBf16) {
    forward_block<Bf16Operands>(a, block, next, layout, scratch);
    return;
  }
#endif
  forward_block<Fp32Operands>(a, block, next, layout, scratch);
}

}  // namespace flashattn::cpu::FA_TARGET
