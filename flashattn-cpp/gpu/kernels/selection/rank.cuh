// A key block's score and index as one sort key, which is greater for the better block.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

using Rank = uint64_t;

// Below all others. Its block is -1, and its score is NaN.
inline constexpr Rank kNoRank = 0;

// NaN counts as -inf, and -0 as 0. The lower block wins a tie.
FA_DEVICE Rank rank_of(float score, int block) {
  const uint32_t bits = bit_cast<uint32_t>(unfused_sum(fmaxf(score, -kInfinity), 0.0F));
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return Rank{ordered} << 32 | ~static_cast<uint32_t>(block);
}

FA_DEVICE int block_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

FA_DEVICE float score_of(Rank rank) {
  const auto ordered = static_cast<uint32_t>(rank >> 32);
  return bit_cast<float>(ordered >> 31 != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

}  // namespace flashattn::gpu
