// Backward's tile of keys and values, for Operands that hold pairs.
#pragma once

#include <type_traits>

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/operands.h"

namespace flashattn::cpu::FA_TARGET {

// Backward sums over the channels of K and V, and over the keys of K, so K is packed in two ways.
template <class Operands>
class PairedTile {
 public:
  PairedTile(const Attention& a, const BackwardLayout& layout, float* scratch)
      : keys_(scratch + layout.keys),
        values_(scratch + layout.values),
        key_pitch_(layout.key_pitch),
        value_pitch_(layout.value_pitch),
        key_columns_(scratch + layout.key_pairs, key_pitch_, a.head_size,
                     scratch + layout.staging) {}

  void fetch(KeySource source, Range keys) {
    first_ = keys.begin;
    key_columns_.start(keys.size());
    for (ptrdiff_t i = 0; i < keys.size(); i += 2) {
      const int present = lesser<int>(2, keys.size() - i);
      Slice pair[2] = {};
      for (int j = 0; j < present; ++j) {
        const Slot slot = source.slot(first_ + i + j);
        pair[j] = source.key(slot);
        Operands::pack_channels(pair[j], keys_ + (i + j) * key_pitch_);
        Operands::pack_channels(source.value(slot), values_ + (i + j) * value_pitch_);
      }
      key_columns_.pack(i / 2, pair, present);
    }
  }

  FA_INLINE bool starts_pair(int key) const { return (key - first_) % 2 == 0; }

  // K and V from the given key on: a row for each key.
  FA_INLINE Matrix keys_from(int key) const {
    return {keys_ + (key - first_) * key_pitch_, key_pitch_, 1};
  }
  FA_INLINE Matrix value_rows_from(int key) const {
    return {values_ + (key - first_) * value_pitch_, value_pitch_, 1};
  }

  // K^T from the given key's pair on.
  FA_INLINE Matrix key_columns_from(int key) const { return key_columns_.from((key - first_) / 2); }

 private:
  float* keys_;
  float* values_;
  ptrdiff_t key_pitch_;
  ptrdiff_t value_pitch_;
  KeyColumns<Operands> key_columns_;
  int first_ = 0;
};

template <class Operands>
using BackwardTile =
    std::conditional_t<Operands::kPerWord == 1, KeyTile<Operands>, PairedTile<Operands>>;

// Two entries of a matrix as one.
template <class Operands>
FA_INLINE Lanes paired(const Lanes& low, const Lanes& high) {
  Lanes words;
  FA_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const Floats pair[] = {low.vector[v], high.vector[v]};
    words.vector[v] = Operands::pack_weights(pair);
  }
  return words;
}

}  // namespace flashattn::cpu::FA_TARGET
