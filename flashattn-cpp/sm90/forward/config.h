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
  bool staged_output;   // whether shared memory has room to store the output by TMA
  bool widens = false;  // whether it reads a quantised cache, with a warpgroup more

  constexpr int tile_rows() const { return 64 * warpgroups; }
};

// Smallest first. CMakeLists.txt builds each for both 16-bit types, plain and featured, but those
// that widen only featured and for bf16: fp16 has not the range for whatever a scale may be.
inline constexpr ForwardShape kForwardShapes[] = {
    {64, 64, 4, 64, 4, false, true},          {128, 128, 2, 128, 2, true, true},
    {192, 128, 2, 128, 2, false, false},      {256, 256, 2, 64, 2, false, false},
    {128, 128, 2, 128, 2, false, true, true},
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
  static constexpr bool kWidens = kShape.widens;

  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (kWarpgroups + 1 + kWidens);
  static constexpr int kProducerRegisters = kThreads == 384 ? 40 : 32;
  static constexpr int kWidenerRegisters = 80;
  static constexpr int kWarpsPerLoad = kWidens ? 2 : 1;  // of a block of keys, or of values
  static constexpr int kConsumerRegisters = kWidens ? 200 : kWarpgroups == 2 ? 232 : 112;
};

}  // namespace flashattn::sm90
