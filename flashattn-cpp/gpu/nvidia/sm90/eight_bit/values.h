// The transposed copy of V. 8-bit wgmma needs the summed axis, here the keys, innermost.
#pragma once

#include "common/tiling.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm90/eight_bit/config.h"

namespace flashattn::gpu::nvidia::sm90 {

// The values of a step. It has a row of 64 bytes for each channel, swizzled for wgmma. Every 16
// keys are in the order in which lanes hold their weights: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
template <int kChannels>
struct alignas(1024) ValueTile {
  uint8_t rows[kChannels][kStepKeys];
};

// Each sequence's values as ValueTiles, padded with zeros to whole pairs. int8 becomes e4m3.
class TransposedValues {
 public:
  static constexpr int kPairKeys = 2 * kStepKeys;

  TransposedValues(const Attention& a, void* data)
      : channels(eight_bit_head_size(a)),
        data_(static_cast<uint8_t*>(data)),
        heads_(a.k_heads),
        sequence_pairs_(a.cu_k ? 1 : a.k_tokens / kPairKeys + 1),
        head_pairs_(int64_t{a.batch} * sequence_pairs_ + (a.cu_k ? a.k_tokens / kPairKeys : 0)) {}

  uint64_t bytes() const { return heads_ * head_pairs_ * kPairKeys * channels; }

  // The tile that starts at a sequence's `key`. A key that no query sees may give any tile.
  FA_INLINE uint8_t* tile(int b, int k_start, int head, int key) const {
    const int64_t pair = int64_t{b} * sequence_pairs_ + k_start / kPairKeys + key / kPairKeys;
    const int64_t own = head * head_pairs_ + clamped<int64_t>(pair, 0, head_pairs_ - 1);
    return data_ + (own * kPairKeys + key % kPairKeys) * channels;
  }

  int channels;  // as rounded up

 private:
  uint8_t* data_;
  int heads_;
  int sequence_pairs_;  // how much further on each sequence lies than its k_start says
  int64_t head_pairs_;
};

void transpose_values(const Queue& queue, const Attention& a, const Tiling& tiling,
                      const TransposedValues& values);

// What `precision` does to 16-bit values. It rounds them to e4m3 and transposes them in one pass,
// with scales from `limits`, and notes the channels that exceed theirs. Only those, and their
// neighbours, are read
// again. All three have a number for each sequence, head and channel.
struct ValueRounding {
  Rows limits;
  Rows maxima;  // start at 0
  Rows scales;
};

void quantize_values(const Queue& queue, const Attention& a, const ValueRounding& rounding,
                     const TransposedValues& values);

}  // namespace flashattn::gpu::nvidia::sm90
