// Forward attention for one block of query rows. docs/cpu.md explains the schedule.
#pragma once

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/operands.h"
#include "cpu/kernel/panel.h"

namespace flashattn::cpu::FA_TARGET {

// Adds some keys of the tile to the first kVectors vectors of a panel.
template <class Operands, int kVectors>
__attribute__((noinline)) void attend(const Attention& a, const KeyTile<Operands>& tile, Range keys,
                                      Panel& panel, Lanes* scores) {
  const int count = keys.size();

  // S^T = K * Q^T
  Lanes largest = lowest_lanes();
  multiply<Operands, kVectors>(tile.keys_from(keys.begin), count, panel.queries,
                               ceil_div(a.head_size, Operands::kPerWord),
                               [&](int key, int v, Floats score) FA_INLINE_LAMBDA {
                                 scores[key].vector[v] = score;
                                 largest.vector[v] = maximum(largest.vector[v], score);
                               });
  if (panel.mask.hides_some(keys)) {
    panel.mask.apply<kVectors>(keys, scores);
    largest = largest_of<kVectors>(scores, count);
  }

  const Lanes decay = panel.softmax.advance<Operands, kVectors>(scores, count, largest);

  // O^T = O^T * decay + V^T * P^T
  Lanes* const outputs = panel.outputs;
  multiply<Operands, kVectors>(tile.values_from(keys.begin), a.value_size, scores,
                               ceil_div(count, Operands::kPerWord),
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

template <class Operands>
void forward_block(const Attention& a, const Block& block, const ScratchLayout& layout,
                   float* scratch) {
  const auto lanes_at = [scratch](int at) { return reinterpret_cast<Lanes*>(scratch + at); };
  Panel panels[kMaxBlockRows / kPanelRows];
  int count = 0;
  for (int row = 0; row < block.rows; row += kPanelRows) {
    Panel& panel = panels[count++];
    panel.queries = lanes_at(layout.queries + row * round_up(a.head_size, kLanes));
    panel.outputs = lanes_at(layout.outputs + row * round_up(a.value_size, kLanes));
    panel.first_row = block.first_row + row;
    panel.rows = lesser(kPanelRows, block.rows - row);
    open_panel<Operands>(a, block, panel, scratch + layout.staging);
  }
  if (count == 0) return;

  // Tiles and words are counted from the sequence's first visible key rather than the block's, so
  // a panel does the same arithmetic whichever block it is part of.
  const Range visible = block.sequence.keys_of_any({0, block.sequence.q_len});
  const Range wanted = in_steps({panels[0].mask.keys().begin, panels[count - 1].mask.keys().end},
                                Operands::kPerWord, visible);
  KeyTile<Operands> tile(a, block, layout, scratch);
  for (int key = in_steps(wanted, kTileKeys, visible).begin; key < wanted.end; key += kTileKeys) {
    const Range fetched = overlap({key, key + kTileKeys}, wanted);
    tile.fetch(fetched);
    for (int i = 0; i < count; ++i) {
      Panel& panel = panels[i];
      const Range keys = overlap(in_steps(panel.mask.keys(), Operands::kPerWord, visible), fetched);
      if (keys.size() == 0) continue;
      if (panel.rows > kLanes) {
        attend<Operands, kPanelVectors>(a, tile, keys, panel, lanes_at(layout.scores));
      } else {
        attend<Operands, 1>(a, tile, keys, panel, lanes_at(layout.scores));
      }
    }
  }

  for (int i = 0; i < count; ++i) close_panel(a, block, panels[i], scratch + layout.staging);
}

inline void forward(const Attention& a, const Block& block, const ScratchLayout& layout,
                    float* scratch) {
#if FA_BF16_DOT
  if (a.q.type == Type::kBf16) {
    forward_block<Bf16Operands>(a, block, layout, scratch);
    return;
  }
#endif
  forward_block<Fp32Operands>(a, block, layout, scratch);
}

}  // namespace flashattn::cpu::FA_TARGET
