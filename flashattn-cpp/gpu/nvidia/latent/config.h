// The instantiations of the mma.sync kernel for latent attention.
#pragma once

#include "common/latent.h"

namespace flashattn::gpu::nvidia {

// A cache's row in chunks of 16 bytes.
template <Type kCache>
struct LatentRow {
  static constexpr int kLatentChunks = kLatentChannels * bytes_of(kCache) / 16;
  static constexpr int kFirstRotary = kLatentChunks + (kCache == Type::kMla656 ? 1 : 0);
  static constexpr int kChunks = kFirstRotary + kRotaryChannels / (kCache == Type::kE4m3 ? 16 : 8);
};

// A *team* of warps divides the channels of one or two slabs of 16 rows.
template <Type kCacheType, int kTileRows>
struct LatentConfig {
  static constexpr Type kCache = kCacheType;
  static constexpr bool kQuantised = is_quantised(kCache);
  // What the tensor cores multiply. fp16 holds every e4m3 number exactly.
  static constexpr Type kOperand = kQuantised ? Type::kFp16 : kCache;
  static constexpr int kPacking = kQuantised ? 2 : 1;  // channels in 16 bits

  static constexpr int kTeamWarps = kLatentChannels / Mla656::kGroup;
  static constexpr int kSlabs = kTileRows == 16 ? 1 : 2;
  static constexpr int kTeams = kTileRows / (16 * kSlabs);
  static constexpr int kWarps = kTeams * kTeamWarps;
  static constexpr int kBlocksPerMultiprocessor = kSlabs == 1 ? 3 : 2 / kTeams;

  static constexpr int kStepKeys = kQuantised && kSlabs == 1 ? 32 : 16;
  // In chunks. It is odd, so that eight rows of one chunk fall into different banks.
  static constexpr int kPitch = LatentRow<kCache>::kChunks | 1;
  static constexpr int kStageBytes = kStepKeys * kPitch * 16;
  static constexpr int kStages = 64 * 1024 / kStageBytes;
  // At least sizeof(LatentShared).
  static constexpr int kSharedBytes = kStages * kStageBytes +
                                      kTeamWarps * kTileRows * kStepKeys * 4 +
                                      kTileRows * kRotaryChannels * 2 + 384;
};

}  // namespace flashattn::gpu::nvidia
