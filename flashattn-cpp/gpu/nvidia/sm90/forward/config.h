// The instantiations of the forward kernel, and the choice among them.
#pragma once

#include "gpu/math/epilogue.cuh"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {

// The layout for heads up to a size.
struct ForwardShape {
  int head_size;
  int value_size;
  int warpgroups;  // of consumers, with 64 queries each
  int block_keys;
  int stages;  // of keys, and of values
  bool queries_in_registers;
  bool staged_output;  // whether shared memory has room to store the output by TMA

  constexpr int tile_rows() const { return 64 * warpgroups; }
  bool holds(const Attention& a) const {
    return a.head_size <= head_size && a.value_size <= value_size;
  }
};

// CMakeLists.txt builds each for both 16-bit types. The first ones go from small to large, and have
// every OptionSet that they have room for.
inline constexpr ForwardShape kForwardShapes[] = {
    {64, 64, 4, 64, 4, false, true},     {128, 128, 2, 128, 2, true, true},
    {192, 128, 2, 128, 2, false, false}, {256, 256, 2, 64, 2, false, true},
    {96, 96, 2, 128, 2, true, true},     {192, 192, 2, 64, 3, true, true},
};
// Those from here on are only for prompts without options, which they spare products of padding.
inline constexpr int kFirstNarrowedShape = 4;
inline constexpr int kForwardShapeCount = sizeof kForwardShapes / sizeof(ForwardShape);

// The smallest shape that holds the call's heads, which are at most kLargestTunedHead.
inline int choose_forward_shape(const Attention& a) {
  int index = 0;
  while (!kForwardShapes[index].holds(a)) ++index;
  return index;
}

// Likewise for a prompt without options.
inline int choose_plain_shape(const Attention& a) {
  const int index = choose_forward_shape(a);
  for (int narrowed = kFirstNarrowedShape; narrowed < kForwardShapeCount; ++narrowed) {
    const ForwardShape& shape = kForwardShapes[narrowed];
    if (shape.holds(a) && shape.value_size < kForwardShapes[index].value_size) return narrowed;
  }
  return index;
}

// The options beyond scale, band and sinks; code for more would slow each set by a tenth. kLight
// has softcap, ALiBi, masks, ranges, dropout and block masks of whole tiles. kStagedBias has a bias
// that TMA loads in place of ALiBi. "Featured" is any but the first.
enum class OptionSet { kNone, kLight, kStagedBias, kAll };

template <Type kElementType, int kShapeIndex, OptionSet kLevel>
struct ForwardConfig {
  static constexpr ForwardShape kShape = kForwardShapes[kShapeIndex];
  static constexpr Type kType = kElementType;
  static constexpr bool kFeatured = kLevel >= OptionSet::kLight;
  static constexpr bool kAllOptions = kLevel == OptionSet::kAll;
  static constexpr bool kStagesBias = kLevel == OptionSet::kStagedBias;  // in the output's buffers
  static constexpr bool kTakesBias = kLevel >= OptionSet::kStagedBias;
  static constexpr bool kMixesSteps = kStagesBias;  // careful ones, and quick ones for plain blocks
  static constexpr Units kUnits = kTakesBias ? Units::kNatural : Units::kBase2;
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kKeyRowBytes = 2 * round_up(kHeadSize, kPanelColumns);
  static constexpr int kValueSize = kShape.value_size;
  static constexpr int kValueColumns = round_up(kValueSize, kPanelColumns);
  static constexpr int kWarpgroups = kShape.warpgroups;
  static constexpr int kTileRows = kShape.tile_rows();
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kStages = kShape.stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers && !kTakesBias;
  static constexpr bool kStagedOutput = kShape.staged_output;
  static constexpr int kStagedColumns = kValueColumns % 128 == 0 ? 128 : 64;  // at a time
  static constexpr bool kSkipsBlocks = kFeatured;              // those that the tile map leaves out
  static constexpr bool kFusesScale = !kFeatured;              // in careful steps too
  static constexpr bool kMixesHeads = kTileRows > kBlockKeys;  // see mix_heads

  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kProducerRegisters = kThreads == 384 ? 40 : 32;
  static constexpr int kLoaderWarps = 2;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : 112;
};

}  // namespace flashattn::gpu::nvidia::sm90
