// The instantiations of the forward kernel, and the choice among them.
#pragma once

#include "common/attention.h"

namespace flashattn::sm90 {

// How the kernel is laid out for heads up to a size.
struct ForwardShape {
  int head_size;
  int value_size;
  int warpgroups;  // that compute; each takes 64 queries of a tile
  int block_keys;
  int stages;  // of keys, and of values
  bool queries_in_registers;
  bool staged_output;  // whether shared memory has room to store the output by TMA

  constexpr int tile_rows() const { return 64 * warpgroups; }
};

// Smallest first. CMakeLists.txt builds each for both 16-bit types, plain and featured.
inline constexpr ForwardShape kForwardShapes[] = {
    {64, 64, 4, 64, 4, false, true},
    {128, 128, 2, 128, 2, true, true},
    {192, 128, 2, 128, 2, false, false},
    {256, 256, 2, 64, 2, false, false},
};
inline constexpr int kForwardShapeCount = sizeof kForwardShapes / sizeof(ForwardShape);

// The kernel's one template parameter.
template <Type kElementType, int kShapeIndex, bool kHasFeatures>
struct ForwardConfig {
  static constexpr ForwardShape kShape = kForwardShapes[kShapeIndex];
  static constexpr Type kType = kElementType;
  // Whether scores may be changed by more than a scale and a mask.
  static constexpr bool kFeatured = kHasFeatures;
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kValueSize = kShape.value_size;
  static constexpr int kWarpgroups = kShape.warpgroups;
  static constexpr int kTileRows = kShape.tile_rows();
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kStages = kShape.stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr bool kStagedOutput = kShape.staged_output;

  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : 112;
};

}  // namespace flashattn::sm90
