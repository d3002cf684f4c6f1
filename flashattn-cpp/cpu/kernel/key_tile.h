// A tile of keys and their values, fetched once for all the panels of a block.
#pragma once

#include "cpu/kernel/dequantise.h"
#include "cpu/kernel/key_columns.h"
#include "cpu/kernel/prefetcher.h"

namespace flashattn::cpu::FA_TARGET {

// The part of the tile at keys.begin that the i-th of `count` panels prefetches.
FA_INLINE Range prefetch_part(Range keys, int i, int count) {
  const int size = ceil_div(kTileKeys, count);
  return overlap({keys.begin + i * size, keys.begin + (i + 1) * size}, keys);
}

// Where the keys and values of a block lie.
class KeySource {
 public:
  // If there are `listed` slots, key i is the i-th of those.
  KeySource(const Attention& a, const Block& block, const Slot* listed = nullptr)
      : a_(&a),
        k_(a.k, block.k_head, a.head_size),
        v_(a.v, block.k_head, a.value_size),
        listed_(listed),
        batch_(block.batch),
        start_(block.sequence.k_start),
        head_(block.k_head) {}

  // The same for a tile from key `first` on, but that the keys whose bits are set read as zeros.
  FA_INLINE KeySource without(int first, KeyBits blanks) const {
    KeySource source = *this;
    source.first_blank_ = first;
    source.blanks_ = blanks;
    return source;
  }

  FA_INLINE Slot slot(int key) const {
    if (is_blank(key)) return {kBlankPage, 0};
    return listed_ != nullptr ? listed_[key] : a_->pages.slot(batch_, start_ + key);
  }
  FA_INLINE Slice key(Slot slot) const { return k_.row(slot); }
  FA_INLINE Slice value(Slot slot) const { return v_.row(slot); }

  FA_INLINE bool is_quantised() const {
    return flashattn::is_quantised(a_->k.type) || flashattn::is_quantised(a_->v.type);
  }

  // Reads a key and its value as fp32. A value that is part of its key is not copied.
  FA_INLINE void widen(int index, float* key, float* value) const {
    if (is_blank(index)) {
      fill(key, a_->head_size, 0);
      return fill(value, a_->value_size, 0);
    }
    const Slot at = slot(index);
    const auto read = [&](const Quantisation& of_key, const Quantisation& of_value)
                          FA_INLINE_LAMBDA {
                            read_cached(a_->k, of_key, at, head_, a_->head_size, key);
                            if (a_->values_from_keys) return;
                            read_cached(a_->v, of_value, at, head_, a_->value_size, value);
                          };
    if (flashattn::is_quantised(a_->q.type)) {
      read(a_->k_scales.of(batch_, index), a_->v_scales.of(batch_, index));
    } else {
      read(a_->k_quantisation, a_->v_quantisation);
    }
  }

  FA_INLINE void prefetch(Range keys, Prefetcher& prefetcher) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      const Slot at = slot(key);
      prefetcher.add(k_.row(at));
      if (!a_->values_from_keys) prefetcher.add(v_.row(at));
    }
  }

 private:
  static constexpr int kBlankPage = -1;

  struct Head {
    Head(const Rows& tensor, int head, int channels)
        : first(row_of(tensor, 0, 0, head, elements_of(tensor.type, channels))),
          page_bytes(tensor.batch_stride * bytes_of(tensor.type)),
          token_bytes(tensor.token_stride * bytes_of(tensor.type)) {}

    FA_INLINE Slice row(Slot slot) const {
      if (slot.page == kBlankPage) return {const_cast<float*>(kZeros), first.type, 1, first.count};
      return {static_cast<char*>(first.data) + slot.page * page_bytes + slot.token * token_bytes,
              first.type, first.stride, first.count};
    }

    Slice first;
    int64_t page_bytes;
    int64_t token_bytes;
  };

  FA_INLINE bool is_blank(int key) const {
    return blanks_ != 0 && (blanks_ >> (key - first_blank_) & 1) != 0;
  }

  const Attention* a_;
  Head k_;
  Head v_;
  const Slot* listed_;
  int batch_;
  int start_;
  int head_;
  int first_blank_ = 0;
  KeyBits blanks_ = 0;
};

// A packed copy, so that the products need not know how k and v are stored. Values that are part of
// their keys are read from those, unless Operands packs pairs of keys.
template <class Operands>
class KeyTile {
 public:
  KeyTile(const Attention& a, const ScratchLayout& layout, float* scratch)
      : keys_hold_values_(a.values_from_keys && Operands::kPerWord == 1),
        keys_(scratch + layout.keys),
        values_(keys_hold_values_ ? keys_ : scratch + layout.values),
        key_pitch_(layout.key_pitch),
        value_pitch_(keys_hold_values_ ? key_pitch_ : layout.value_pitch),
        value_columns_(values_, value_pitch_, a.value_size, scratch + layout.staging) {}

  void fetch(KeySource source, Range keys) {
    first_ = keys.begin;
    if (Operands::kPerWord == 1 && source.is_quantised()) {
      for (int key = keys.begin; key < keys.end; ++key) {
        source.widen(key, key_at(key), value_at(key));
      }
      return;
    }
    value_columns_.start(keys.size());
    for (int key = keys.begin; key < keys.end; key += Operands::kPerWord) {
      const int present = lesser(Operands::kPerWord, keys.end - key);
      Slice values[Operands::kPerWord] = {};
      for (int i = 0; i < present; ++i) {
        const Slot slot = source.slot(key + i);
        Operands::pack_channels(source.key(slot), key_at(key + i));
        values[i] = source.value(slot);
      }
      if (!keys_hold_values_) value_columns_.pack(word_of(key), values, present);
    }
  }

  // K from the given key on: a row for each key.
  FA_INLINE Matrix keys_from(int key) const { return {key_at(key), key_pitch_, 1}; }

  // K^T and V likewise, for fp32 operands.
  FA_INLINE Matrix key_columns_from(int key) const { return {key_at(key), 1, key_pitch_}; }
  FA_INLINE Matrix value_rows_from(int key) const { return {value_at(key), value_pitch_, 1}; }

  // V^T from the given key on, which starts a word: a row for each channel.
  FA_INLINE Matrix values_from(int key) const { return value_columns_.from(word_of(key)); }

 private:
  FA_INLINE float* key_at(int key) const { return keys_ + (key - first_) * key_pitch_; }

  FA_INLINE float* value_at(int key) const { return values_ + (key - first_) * value_pitch_; }
  FA_INLINE int word_of(int key) const { return (key - first_) / Operands::kPerWord; }

  bool keys_hold_values_;
  float* keys_;
  float* values_;
  ptrdiff_t key_pitch_;
  ptrdiff_t value_pitch_;
  KeyColumns<Operands> value_columns_;
  int first_ = 0;
};

}  // namespace flashattn::cpu::FA_TARGET
