// The instantiations of the forward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm80 {

// Shared memory for the job.
inline constexpr int kForwardJobBytes = 128;

// The layout for heads up to a size.
struct ForwardShape {
  int head_size;
  int value_size;
  int warps;
  int warp_rows;
  int block_keys;
  int stages;  // with one, loads of K and V alternate
  bool queries_in_registers;
  int blocks;  // per multiprocessor, for __launch_bounds__
  bool has_featured = false;

  constexpr int tile_rows() const { return warps * warp_rows; }
  constexpr int stage_bytes() const { return 2 * block_keys * (head_size + value_size); }

  // Q that moves on to registers overlays the stages, except what the first load fills.
  constexpr int query_offset() const {
    if (!queries_in_registers) return stages * stage_bytes();
    return stages == 1 ? 2 * block_keys * head_size : stage_bytes();
  }

  constexpr int shared_bytes() const {
    return kForwardJobBytes +
           greater(query_offset() + 2 * tile_rows() * head_size, stages * stage_bytes());
  }
};

// A call takes the first that suits it and the card. CMakeLists.txt builds each in fp16 and bf16.
inline constexpr ForwardShape kForwardShapes[] = {
    {32, 32, 4, 32, 64, 2, true, 3},    {64, 64, 4, 32, 64, 2, true, 2, true},
    {128, 128, 4, 32, 64, 1, false, 2}, {128, 128, 4, 32, 32, 1, false, 2, true},
    {192, 128, 8, 16, 64, 2, true, 1},  {256, 256, 8, 16, 32, 2, true, 1, true},
    {128, 128, 4, 16, 64, 2, true, 3},
};
// The last one is only for chunks of few rows.
inline constexpr int kShortTileShape = sizeof kForwardShapes / sizeof(ForwardShape) - 1;
inline constexpr int kForwardShapeCount = kShortTileShape;

template <Type kElementType, int kShapeIndex, bool kHasFeatures>
struct ForwardConfig {
  static constexpr ForwardShape kShape = kForwardShapes[kShapeIndex];
  static constexpr Type kType = kElementType;
  static constexpr bool kFeatured = kHasFeatures;  // see Attention::is_featured
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kValueSize = kShape.value_size;
  static constexpr int kThreads = 32 * kShape.warps;
  static constexpr int kSlabs = kShape.warp_rows / 16;
  static constexpr int kTileRows = kShape.tile_rows();
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kStages = kShape.stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr int kQueryOffset = kShape.query_offset();
  static constexpr int kBlocks = kShape.blocks;
  static constexpr bool kHalfSums = false;
};

// Whether a shape has a kernel for `precision` fp16: those that GeForce cards would choose.
constexpr bool has_half_sums(const ForwardShape& shape) {
  return shape.head_size == 64 || (shape.head_size == 128 && shape.block_keys == 32);
}

// "Half sums": quick steps accumulate in fp16. An overflow is rerun with careful steps, in fp32.
template <int kShapeIndex>
struct HalfSumsConfig : ForwardConfig<Type::kFp16, kShapeIndex, false> {
  static constexpr bool kHalfSums = true;
};

}  // namespace flashattn::gpu::nvidia::sm80
