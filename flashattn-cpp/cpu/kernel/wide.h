// Decoding for a wide Bundle, on the forward kernel's panels. See docs/kernels/cpu.md.
#pragma once

#include "cpu/kernel/forward.h"

namespace flashattn::cpu::FA_TARGET {

// A panel's part of a partial result: unnormalised outputs, then the softmax state.
FA_INLINE Lanes* part_of_panel(float* partial, int first_row, const ForwardLayout& layout) {
  return lanes_at(partial + first_row * (layout.value_size + kSavedRowFloats));
}

// Iterates over a split's tiles. With indices, each tile numbers its keys from 0.
class WideWalk {
 public:
  FA_INLINE WideWalk(const Attention& a, const Bundle& bundle, Range split)
      : a_(a), bundle_(bundle), rest_(split) {}

  FA_INLINE KeySource source() const {
    return {a_, bundle_.as_block(), a_.indices ? slots_ : nullptr};
  }

  // Returns the next tile's keys; none at the end. source() may lose the previous tile.
  FA_INLINE Range advance() {
    if (a_.indices) return {0, bundle_.gather(a_, rest_, kWideKeys, slots_)};
    const Range tile{rest_.begin, lesser(rest_.begin + kWideKeys, rest_.end)};
    rest_.begin = tile.end;
    return tile;
  }

 private:
  const Attention& a_;
  const Bundle& bundle_;
  Range rest_;
  Slot slots_[kWideKeys];
};

template <class Operands>
void decode_panels(const Attention& a, const Bundle& bundle, Range split,
                   const ForwardLayout& layout, float* scratch, float* partial) {
  ForwardPanel panels[kMaxBundleRows / kPanelRows];
  const int count = ceil_div(bundle.rows, kPanelRows);
  for (int i = 0; i < count; ++i) {
    panels[i].assign(a, bundle.as_block(), i * kPanelRows, layout, scratch);
    panels[i].outputs = part_of_panel(partial, i * kPanelRows, layout);
    panels[i].open<Operands>(a, scratch + layout.staging);
  }
  Lanes* const scores = lanes_at(scratch + layout.scores);
  Lanes* const terms = lanes_at(scratch + layout.terms);

  WideWalk walk(a, bundle, split);
  const KeySource source = walk.source();
  KeyTile<Operands> tile(a, layout, scratch);
  Prefetcher prefetcher;
  for (Range next = walk.advance(); next.size() > 0;) {
    const Range fetched = next;
    const bool is_seen = fetch_seen(a, panels, count, source, fetched, tile);
    next = walk.advance();
    for (int i = 0; i < count; ++i) {
      source.prefetch(prefetch_part(next, i, count), prefetcher);
      attend_all(a, tile, is_seen ? fetched : Range{0, 0}, Operands::kPerWord, panels[i], scores,
                 terms, prefetcher);
    }
  }
  for (int i = 0; i < count; ++i) panels[i].softmax.save(panels[i].outputs + layout.value_size);
}

inline void decode_wide(const Attention& a, const Bundle& bundle, Range split,
                        const DecodeLayout& layout, float* scratch, float* partial) {
  with_operands(a, [&](auto operands) {
    decode_panels<decltype(operands)>(a, bundle, split, layout.wide, scratch, partial);
  });
}

inline void merge_wide(const Attention& a, const Bundle& bundle, const DecodeLayout& layout,
                       float* scratch, float* partials, int count) {
  const ForwardLayout& wide = layout.wide;
  for (int first = 0; first < bundle.rows; first += kPanelRows) {
    ForwardPanel panel;
    panel.assign(a, bundle.as_block(), first, wide, scratch);
    Lanes* const outputs = panel.outputs = part_of_panel(partials, first, wide);
    panel.softmax.resume(outputs + wide.value_size);
    for (int i = 1; i < count; ++i) {
      const Lanes* const part = part_of_panel(partials + i * layout.partial_floats, first, wide);
      for (int v = 0; v * kLanes < panel.rows; ++v) {
        const auto [own, other] = panel.softmax.merge(part + wide.value_size, v);
        for (int c = 0; c < a.value_size; ++c) {
          Floats& output = outputs[c].vector[v];
          output = multiply_add(output, own, part[c].vector[v] * other);
        }
      }
    }
    panel.close(a, scratch + wide.staging);
  }
}

}  // namespace flashattn::cpu::FA_TARGET
