// The transpose of a tile's keys or values: the left factor of a product that sums over keys.
#pragma once

#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

// It has a row for each channel. A RegisterTile reads those at any stride, so the words of a key
// stay together. For tmm they are transposed, kLanes words of keys at a time.
template <class Operands>
class KeyColumns {
 public:
  FA_INLINE KeyColumns(float* room, ptrdiff_t pitch, int channels, float* staging)
      : words_(room), staging_(staging), pitch_(pitch), channels_(round_up(channels, kLanes)) {}

  // Begins a tile of this many keys.
  FA_INLINE void start(int keys) {
    count_ = ceil_div(keys, Operands::kPerWord);
    if (Operands::kUsesTmm) pitch_ = round_up(count_, kLanes);
  }

  // Packs a word's worth of keys, of which the first `present` exist. Words come in order.
  FA_INLINE void pack(ptrdiff_t word, const Slice* rows, int present) const {
    if (!Operands::kUsesTmm) return Operands::pack_values(rows, present, words_ + word * pitch_);
    const ptrdiff_t staged = word % kLanes;
    Operands::pack_values(rows, present, staging_ + staged * channels_);
    if (staged + 1 < kLanes && word + 1 < count_) return;
    for (ptrdiff_t c = 0; c < channels_; c += kLanes) {
      transpose(words_ + c * pitch_ + word - staged, pitch_, staging_ + c, channels_);
    }
  }

  FA_INLINE Matrix from(ptrdiff_t word) const {
    if (Operands::kUsesTmm) return {words_ + word, pitch_, 1};
    return {words_ + word * pitch_, 1, pitch_};
  }

 private:
  float* words_;
  float* staging_;
  ptrdiff_t pitch_;
  ptrdiff_t channels_;  // in whole vectors
  int count_ = 0;       // of words
};

}  // namespace flashattn::cpu::FA_TARGET
