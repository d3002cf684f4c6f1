// The shape of a latent cache's tokens, and the mla656 format.
#pragma once

#include "common/quantised.h"
#include "common/views.h"
#include "flashattn.h"

namespace flashattn {

// The tuned kernels' shape: channels that are both key and value, then optional rotary ones.
inline constexpr int kLatentChannels = FLASHATTN_MLA656_VALUE_SIZE;
inline constexpr int kRotaryChannels = 64;

// A token's bytes are its latent channels in e4m3, an fp32 scale for each group of those, and its
// rotary channels in bf16. They need no alignment.
struct Mla656 {
  static constexpr int kChannels = kLatentChannels + kRotaryChannels;
  static constexpr int kGroup = 128;
  static constexpr int kScalesAt = kLatentChannels;
  static constexpr int kRotaryAt = kScalesAt + 4 * kLatentChannels / kGroup;
  static constexpr int kBytes = kRotaryAt + 2 * kRotaryChannels;
  static_assert(kBytes == FLASHATTN_MLA656_BYTES && kChannels == FLASHATTN_MLA656_HEAD_SIZE);

  FA_INLINE static int scale_at(int channel) { return kScalesAt + channel / kGroup * 4; }
  FA_INLINE static int rotary_at(int channel) {
    return kRotaryAt + 2 * (channel - kLatentChannels);
  }

  template <int kCount>
  FA_INLINE static uint32_t get(Strided<const uint8_t> row, int at) {
    uint32_t bits = 0;
    for (int i = 0; i < kCount; ++i) bits |= uint32_t{row[at + i]} << (8 * i);
    return bits;
  }

  template <int kCount>
  FA_INLINE static void put(Strided<uint8_t> row, int at, uint32_t bits) {
    for (int i = 0; i < kCount; ++i) row[at + i] = static_cast<uint8_t>(bits >> (8 * i));
  }

  FA_INLINE static float load(Strided<const uint8_t> row, int channel) {
    if (channel >= kLatentChannels) {
      return from_bf16(static_cast<uint16_t>(get<2>(row, rotary_at(channel))));
    }
    return from_code(Type::kE4m3, row[channel]) * bit_cast<float>(get<4>(row, scale_at(channel)));
  }
};

}  // namespace flashattn
