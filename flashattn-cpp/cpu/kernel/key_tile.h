// A tile of keys and their values, fetched once for all the panels of a block.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

// Where the keys and values of a block lie.
class KeySource {
 public:
  KeySource(const Attention& a, const Block& block)
      : k_(a.k, block, a.head_size), v_(a.v, block, a.value_size) {}

  FA_INLINE Strip key(int key) const { return k_.row(key); }
  FA_INLINE Strip value(int key) const { return v_.row(key); }

  FA_INLINE void prefetch(Range keys, Prefetcher& prefetcher) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      prefetcher.add(k_.row(key));
      prefetcher.add(v_.row(key));
    }
  }

 private:
  struct Head {
    Head(const Rows& tensor, const Block& block, int channels)
        : first(row_of(tensor, block.batch, block.sequence.k_start, block.k_head, channels)),
          bytes_apart(tensor.token_stride * bytes_of(tensor.type)) {}

    FA_INLINE Strip row(int key) const {
      return {static_cast<char*>(first.data) + key * bytes_apart, first.type, first.stride,
              first.count};
    }

    Strip first;
    int64_t bytes_apart;
  };

  Head k_;
  Head v_;
};

// The products read this copy, so they need not know how k and v are stored.
template <class Operands>
class KeyTile {
 public:
  KeyTile(const ScratchLayout& layout, float* scratch)
      : keys_(scratch + layout.keys),
        values_(scratch + layout.values),
        key_pitch_(layout.key_pitch),
        value_pitch_(layout.value_pitch) {}

  void fetch(KeySource source, Range keys) {
    first_ = keys.begin;
    for (int key = keys.begin; key < keys.end; key += Operands::kPerWord) {
      const int present = lesser(Operands::kPerWord, keys.end - key);
      Strip values[Operands::kPerWord] = {};
      for (int i = 0; i < present; ++i) {
        Operands::pack_channels(source.key(key + i), key_at(key + i));
        values[i] = source.value(key + i);
      }
      Operands::pack_values(values, present, value_at(key));
    }
  }

  // K from the given key on: a row for each key.
  FA_INLINE Matrix keys_from(int key) const { return {key_at(key), key_pitch_, 1}; }

  // V^T from the given key on, which starts a word: a row for each channel.
  FA_INLINE Matrix values_from(int key) const { return {value_at(key), 1, value_pitch_}; }

 private:
  FA_INLINE float* key_at(int key) const { return keys_ + (key - first_) * key_pitch_; }

  FA_INLINE float* value_at(int key) const {
    return values_ + (key - first_) / Operands::kPerWord * value_pitch_;
  }

  float* keys_;
  float* values_;
  ptrdiff_t key_pitch_;
  ptrdiff_t value_pitch_;
  int first_ = 0;
};

}  // namespace flashattn::cpu::FA_TARGET
