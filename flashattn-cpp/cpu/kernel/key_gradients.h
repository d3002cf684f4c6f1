// Sums a block's dK and dV for one tile, and adds them to the other blocks'.
#pragma once

#include "cpu/kernel/backward_panel.h"

namespace flashattn::cpu::FA_TARGET {

// Adds factors * rows to kVectors vectors of channels of each key's sums.
template <class Operands, int kVectors>
FA_INLINE void add_over_rows(const Lanes* factors, int keys, const Lanes* rows,
                             ptrdiff_t panel_stride, int panels, float* sums, ptrdiff_t pitch,
                             Prefetcher& prefetcher) {
  if (panels <= 0) __builtin_unreachable();
  const auto add_panels = [&](auto& tile) FA_INLINE_LAMBDA {
    for (ptrdiff_t i = 0; i < panels; ++i) {
      const Matrix left{reinterpret_cast<const float*>(factors + i * kPanelEntries), kPanelRows, 1};
      tile.add(left, rows + i * panel_stride, kPanelRows / Operands::kPerWord);
    }
  };
  sum_tiles<Operands, kVectors>(keys, prefetcher, add_panels, Into<true>{sums, pitch});
}

// dK or dV.
class KeyGradient {
 public:
  // Its channels start at `skipped` in each key's row of the block's totals.
  KeyGradient(const Rows& tensor, int channels, float factor, float* sums, int pitch,
              int64_t skipped, const BackwardLayout& layout, const BackwardBlock& block)
      : tensor_(tensor),
        channels_(channels),
        factor_(factor),
        sums_(sums),
        pitch_(pitch),
        skipped_(skipped),
        totals_pitch_(layout.head_size + layout.value_size),
        panel_stride_(layout.row_floats),
        block_(block) {}

  void start(Range tile) {
    tile_ = tile;
    __builtin_memset(sums_, 0, sizeof(float) * tile.size() * pitch_);
  }

  // Adds a query tile's product. `factors` is its first panel's P or dS from keys.begin on, and
  // `rows` that panel's d_output_rows or query_rows.
  template <class Operands>
  __attribute__((noinline)) void add(const Lanes* factors, Range keys, const Lanes* rows,
                                     int panels, Prefetcher& prefetcher) const {
    float* const sums = sums_of(keys.begin);
    int c = 0;
    for (; c + kLanes < channels_; c += kPanelRows) {
      add_over_rows<Operands, kPanelVectors>(factors, keys.size(), rows + c, panel_stride_, panels,
                                             sums + c, pitch_, prefetcher);
    }
    if (c < channels_) {
      add_over_rows<Operands, 1>(factors, keys.size(), rows + c, panel_stride_, panels, sums + c,
                                 pitch_, prefetcher);
    }
  }

  // Prefetches what `finish` touches for these keys.
  void prefetch(Range keys, Prefetcher& prefetcher) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!is_first() || !is_last()) prefetcher.add({total_of(key), Type::kFp32, 1, channels_});
      if (is_last()) prefetcher.add(row_of_key(key));
    }
  }

  // `finish` for a tile that no row of the block keeps.
  void skip(Range tile) {
    tile_ = tile;
    if (!is_first() && !is_last()) return;
    start(tile);
    finish();
  }

  // Adds the sums to the totals. The last block writes the gradient instead.
  void finish() const {
    const int channels = channels_;
    for (int key = tile_.begin; key < tile_.end; ++key) {
      float* const sums = sums_of(key);
      float* const to = is_last() ? sums : total_of(key);
      const float* const earlier = is_first() ? nullptr : total_of(key);
      const float factor = is_last() ? factor_ : 1;
      for (int c = 0; c < channels; c += kLanes) {
        const Floats before = earlier != nullptr ? load<Floats>(earlier + c) : Floats{};
        store(to + c, (before + load<Floats>(sums + c)) * factor);
      }
      if (is_last()) write_row(row_of_key(key), sums);
    }
  }

 private:
  FA_INLINE bool is_first() const { return !block_.earlier_keys.contains(tile_.begin); }
  FA_INLINE bool is_last() const { return !block_.later_keys.contains(tile_.begin); }
  FA_INLINE float* sums_of(int key) const { return sums_ + (key - tile_.begin) * pitch_; }
  FA_INLINE float* total_of(int key) const {
    return block_.totals + key * totals_pitch_ + skipped_;
  }

  FA_INLINE Slice row_of_key(int key) const {
    return row_of(tensor_, block_.batch, block_.sequence.k_start + key, block_.k_head, channels_);
  }

  Rows tensor_;
  int channels_;
  float factor_;
  float* sums_;
  ptrdiff_t pitch_;
  ptrdiff_t skipped_;
  ptrdiff_t totals_pitch_;
  ptrdiff_t panel_stride_;
  const BackwardBlock& block_;
  Range tile_{};
};

}  // namespace flashattn::cpu::FA_TARGET
