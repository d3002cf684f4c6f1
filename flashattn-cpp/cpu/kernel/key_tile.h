// A tile of keys and their values, fetched once for all the panels of a block.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

// The copy is what the products read, so only this class knows how k and v are stored.
template <class Operands>
class KeyTile {
 public:
  KeyTile(const Attention& a, const Block& block, const ScratchLayout& layout, float* scratch)
      : a_(a),
        block_(block),
        keys_(scratch + layout.keys),
        values_(scratch + layout.values),
        key_pitch_(layout.key_pitch),
        value_pitch_(layout.value_pitch) {}

  void fetch(Range keys) {
    first_ = keys.begin;
    for (int key = keys.begin; key < keys.end; ++key) {
      Operands::pack_channels(row(a_.k, key, a_.head_size), key_at(key));
    }
    for (int key = keys.begin; key < keys.end; key += Operands::kPerWord) {
      const int present = lesser(Operands::kPerWord, keys.end - key);
      Strip rows[Operands::kPerWord] = {};
      for (int i = 0; i < present; ++i) rows[i] = row(a_.v, key + i, a_.value_size);
      Operands::pack_values(rows, present, value_at(key));
    }
  }

  // K from the given key on: a row for each key.
  FA_INLINE Matrix keys_from(int key) const { return {key_at(key), key_pitch_, 1}; }

  // V^T from the given key on, which starts a word: a row for each channel.
  FA_INLINE Matrix values_from(int key) const { return {value_at(key), 1, value_pitch_}; }

 private:
  FA_INLINE Strip row(const Rows& rows, int key, int channels) const {
    return row_of(rows, block_.batch, block_.sequence.k_start + key, block_.k_head, channels);
  }

  FA_INLINE float* key_at(int key) const { return keys_ + (key - first_) * key_pitch_; }

  FA_INLINE float* value_at(int key) const {
    return values_ + (key - first_) / Operands::kPerWord * value_pitch_;
  }

  const Attention& a_;
  const Block& block_;
  float* keys_;
  float* values_;
  ptrdiff_t key_pitch_;
  ptrdiff_t value_pitch_;
  int first_ = 0;
};

}  // namespace flashattn::cpu::FA_TARGET
