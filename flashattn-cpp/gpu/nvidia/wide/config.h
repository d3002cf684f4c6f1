// The instantiations of the mma.sync forward kernel for wide heads.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia {

inline constexpr int kWideStepKeys = 16;
inline constexpr int kWideTeamWarps = 4;       // they divide the channels of a slab
inline constexpr int kWideBuffers = 5;         // each holds a step's keys, or its values
inline constexpr int kWideSpareChannels = 64;  // of Q, for which a scorer has no registers

// The layout for heads and values up to a size.
struct WideShape {
  int head_size;
  int slabs;
  int packing = 1;  // the cache's channels in 16 bits

  // Whether each slab has a team. If not, it has a scorer, and eight summers serve them all.
  constexpr bool has_teams() const { return slabs <= 2; }
  constexpr int rows() const { return 16 * slabs; }
  constexpr int loading_warps() const { return has_teams() ? slabs * kWideTeamWarps : 8; }
  constexpr int warps() const { return loading_warps() + (has_teams() ? 0 : slabs); }
  constexpr int blocks() const { return slabs == 1 ? 1 + packing : 1; }  // on a multiprocessor
  // At least sizeof(WideShared). Loading a step earlier takes two more buffers.
  constexpr int shared_bytes(bool loads_early = false) const {
    const int row_bytes = 2 * head_size / packing + 4;  // with a scale
    const int exchanged = has_teams() ? 4 * kWideTeamWarps * kWideStepKeys
                                      : 4 * kWideStepKeys + 8 + 2 * kWideSpareChannels;
    return (kWideBuffers + 2 * loads_early) * kWideStepKeys * row_bytes + rows() * exchanged + 320;
  }
};

// plugin.cmake builds each in fp16 and bf16, but the last, which is for caches of e4m3 and int8.
inline constexpr WideShape kWideShapes[] = {{512, 1}, {512, 4}, {576, 2}, {512, 1, 2}};
enum WideShapeIndex { kShortWideShape, kTallWideShape, kWidestShape, kQuantisedWideShape };

template <Type kCacheType, int kShapeIndex>
struct WideConfig {
  static constexpr WideShape kShape = kWideShapes[kShapeIndex];
  static constexpr Type kCache = kCacheType;
  static constexpr bool kQuantised = is_quantised(kCache);
  // What the tensor cores multiply. fp16 holds every quantised number exactly.
  static constexpr Type kOperand = kQuantised ? Type::kFp16 : kCache;
  static constexpr int kPacking = kShape.packing;
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr bool kHasTeams = kShape.has_teams();
  static constexpr int kLoadingWarps = kShape.loading_warps();  // the first ones
  static constexpr int kThreads = 32 * kShape.warps();
  static constexpr int kBlocks = kShape.blocks();
};

}  // namespace flashattn::gpu::nvidia
