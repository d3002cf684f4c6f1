// The instantiations of the backward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm80 {

// Shared memory for the JobState.
inline constexpr int kBackwardJobBytes = 256;

// The layout for heads and values up to a size.
struct BackwardShape {
  int head_size;
  int warps;
  int tile_keys;
  int block_queries;
  int blocks;  // per multiprocessor, for __launch_bounds__
  bool has_featured = false;

  constexpr int shared_bytes() const {
    const int k_and_v = 4 * tile_keys * head_size;
    const int p_and_ds = 4 * tile_keys * block_queries;
    const int queries = 4 * block_queries * head_size + 8 * block_queries;
    return k_and_v + p_and_ds + queries + kBackwardJobBytes;
  }
};

// A call takes the first that suits it and the card. CMakeLists.txt builds each in fp16 and bf16.
inline constexpr BackwardShape kBackwardShapes[] = {
    {32, 4, 128, 64, 3},        {64, 4, 128, 64, 2, true}, {128, 8, 128, 64, 1},
    {128, 8, 128, 32, 1, true}, {256, 8, 64, 64, 1, true}, {256, 8, 64, 16, 1, true},
};
inline constexpr int kBackwardShapeCount = sizeof kBackwardShapes / sizeof(BackwardShape);

template <Type kElementType, int kShapeIndex, bool kHasFeatures>
struct BackwardConfig {
  static constexpr BackwardShape kShape = kBackwardShapes[kShapeIndex];
  static constexpr Type kType = kElementType;
  static constexpr bool kFeatured = kHasFeatures;  // see Attention::is_featured
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kWarps = kShape.warps;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kTileKeys = kShape.tile_keys;
  static constexpr int kBlockQueries = kShape.block_queries;
  static constexpr int kBlocks = kShape.blocks;

  // The warp tile of each product, in slabs of 16 rows: the squarer, the less it reads. Of S^T,
  // which gets fewer registers with options or a third resident thread block.
  static constexpr int kScoreSlabs = kTileKeys * kBlockQueries / kWarps >= 32 * 32 ? 2 : 1;
  static constexpr int kScoreColumns =
      lesser(kFeatured || kBlocks > 2 ? 32 / kScoreSlabs : 32, kBlockQueries);
  // Of dk, in one half of the warps, or of dv in the other.
  static constexpr int kKeyColumns = lesser(kHeadSize, 128);
  static constexpr int kKeySlabs = kTileKeys * kHeadSize / (kWarps / 2) / kKeyColumns / 16;
  // Of dq.
  static constexpr int kQuerySlabs = kBlockQueries * kHeadSize / kWarps >= 32 * 32 ? 2 : 1;
  static constexpr int kQueryColumns = 32;
};

}  // namespace flashattn::gpu::nvidia::sm80
