// Copies a cache's rows into a tile; every eight lanes of the summers take two rows. Quantised
// codes go to their place in the 16-bit tile, and are widened (dequantised) there.
#pragma once

#include "gpu/nvidia/latent/row_finder.cuh"
#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/sm90/latent/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class OwnRows {
 public:
  using Finder = RowFinder<Config::kCache, kLatentKeys, LatentShared::kSummerWarps * kLanes, 8>;

  FA_DEVICE explicit OwnRows(LatentShared::Tile& tile) : tile_(tile) {}

  FA_DEVICE unsigned row(unsigned j) const { return Finder::own_row(thread_, j); }

  // Copies row j, or zeros in place of what does not exist.
  FA_DEVICE void copy_numbers(int j, const uint4* latent, const uint4* rotary, bool exists,
                              bool has_rotary) const {
#pragma unroll
    for (int p = 0; p < kLatentPanels; ++p) {
      copy_async<16>(place(j, part(), p), latent + part() + 8 * p, exists);
    }
    copy_async<16>(place(j, part(), kLatentPanels), rotary + part(), exists && has_rotary);
  }

  // Each 128 codes go into the second of the two panels that they become.
  FA_DEVICE void copy_codes(int j, const uint4* chunks, bool exists, bool has_rotary) const {
#pragma unroll
    for (int p = 0; p < kLatentPanels; p += 2) {
      copy_async<16>(place(j, part(), p + 1), chunks + part() + 4 * p, exists);
    }
    if (kScaled && part() == 0) copy_async<16>(place(j, 0), chunks + Row::kLatentChunks, exists);
    copy_async<16>(place(j, part(), kLatentPanels), chunks + Row::kFirstRotary + part(),
                   exists && has_rotary && part() < Row::kChunks - Row::kFirstRotary);
  }

  // Call once the warp's copies have arrived. All lanes read codes before any overwrites them.
  FA_DEVICE void widen() const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 four = kScaled ? *reinterpret_cast<float4*>(place(j, 0)) : float4{1, 1, 1, 1};
      const float scales[] = {four.x, four.y, four.z, four.w};
      uint2 codes[kLatentPanels + 1];
#pragma unroll
      for (int p = 0; p < kWidenedPanels; ++p) {
        const uint4* sixteen = place(j, p % 2 * 4 + part() / 2, lesser(p | 1, kLatentPanels));
        codes[p] = reinterpret_cast<const uint2*>(sixteen)[part() % 2];
        if (p % kBatch != kBatch - 1 && p + 1 != kWidenedPanels) continue;
        __syncwarp();
#pragma unroll
        for (int n = p / kBatch * kBatch; n <= p; ++n) {
          *place(j, part(), n) = widened(codes[n].x, codes[n].y, scales[n / 2 % 4]);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < 2 && kScaled && kType != Type::kBf16; ++j) {
      uint4& x = *place(j, part(), kLatentPanels);
      x = {from_bf16_pair<kType>(x.x), from_bf16_pair<kType>(x.y), from_bf16_pair<kType>(x.z),
           from_bf16_pair<kType>(x.w)};
    }
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr bool kScaled = Config::kCache == Type::kMla656;
  static constexpr int kLatentPanels = kLatentChannels / kPanelColumns;
  static constexpr int kWidenedPanels = kLatentPanels + (kScaled ? 0 : 1);
  static constexpr int kBatch = 4;  // of panels that are read at once
  using Tile = LatentShared::Tile;
  using Row = LatentRow<Config::kCache>;

  FA_DEVICE unsigned part() const { return thread_ % 8; }

  FA_DEVICE uint4* place(unsigned j, unsigned group, int panel = 0) const {
    return reinterpret_cast<uint4*>(&tile_.at(row(0), group)) +
           (j * 32 * Tile::kRowBytes + panel * Tile::kPanelBytes) / 16;
  }

  FA_DEVICE static uint4 widened(uint32_t low, uint32_t high, float scale) {
    const auto pair = [scale](uint32_t codes) {
      uint32_t x;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x) : "h"(static_cast<uint16_t>(codes)));
      const float first = unpack_fp16(x);
      const float second = unpack_fp16(x >> 16);
      if (kType == Type::kFp16) return kScaled ? pack<kType>(first * scale, second * scale) : x;
      // bf16 holds every e4m3 number, so it is the upper half of its fp32.
      x = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
      return kScaled ? packed_fma<kType>(x, pack<kType>(scale, scale), 0) : x;
    };
    return {pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
  }

  Tile& tile_;
  const unsigned thread_ = thread_index();
};

}  // namespace flashattn::gpu::nvidia::sm90
