// The transposed copy of V. 8-bit wgmma needs the summed axis, here the keys, innermost.
#pragma once

#include "common/tiling.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia::sm90 {

// A sequence's values are cut into tiles of 64 keys, and padded with zeros to whole pairs of tiles.
// A tile has a row of 64 bytes for each channel, swizzled for wgmma. Every 16 keys are in the order
// in which lanes hold their weights: 0, 1, 8, 9, 2, 3, 10, 11 and so on. int8 becomes e4m3.
struct TransposedValues {
  static constexpr int kTileKeys = 64;
  static constexpr int kPairKeys = 2 * kTileKeys;

  uint8_t* data;
  int channels;  // as rounded up

  uint64_t bytes(const Attention& a) const { return a.k_heads * pairs(a) * kPairKeys * channels; }

  // The tile that starts at a sequence's `key`. There is room for one pair past its last key's.
  FA_INLINE uint8_t* tile(const Attention& a, int b, const Sequence& s, int head, int key) const {
    const int64_t first = a.cu_k ? s.k_start / kPairKeys + b : int64_t{b} * dense_pairs(a);
    return data + ((head * pairs(a) + first) * kPairKeys + key) * channels;
  }

 private:
  FA_INLINE static int dense_pairs(const Attention& a) { return a.k_tokens / kPairKeys + 1; }

  // Of one head.
  FA_INLINE static int64_t pairs(const Attention& a) {
    return a.cu_k ? a.k_tokens / kPairKeys + a.batch : int64_t{a.batch} * dense_pairs(a);
  }
};

void transpose_values(const Queue& queue, const Attention& a, const Tiling& tiling,
                      const TransposedValues& values);

}  // namespace flashattn::gpu::nvidia::sm90
