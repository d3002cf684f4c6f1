// The instantiations of the wgmma kernel for chunks: the forward kernel's shapes and main loop.
#pragma once

#include "gpu/nvidia/chunk/plan.h"
#include "gpu/nvidia/sm90/forward/forward.h"

namespace flashattn::gpu::nvidia::sm90 {

// CMakeLists.txt builds each shape for both 16-bit types, with and without options.
template <Type kElementType, int kShapeIndex, bool kOptions>
struct ChunkConfig
    : ForwardConfig<kElementType, kShapeIndex, kOptions ? OptionSet::kAll : OptionSet::kNone> {
  static constexpr bool kStagedOutput = false;
  // At head size 128, that leaves room for a third stage. Keys come from memory here, not from L2.
  static constexpr int kStages =
      kForwardShapes[kShapeIndex].stages + (kForwardShapes[kShapeIndex].head_size == 128 ? 1 : 0);
  static constexpr bool kSkipsBlocks = false;
  static constexpr bool kMixesSteps = kOptions;
  static constexpr bool kFusesScale = false;  // parts merge by their true maxima
  static constexpr int kLoaderWarps = 3;
};

struct ChunkParamsWithMaps : ChunkParams {
  CUtensorMap k, v;
  int box_rows;     // as in ForwardParams; 0 if rows come by cp.async
  int early_boxes;  // that each worker prefetches while the plan is made
};

ChunkParamsWithMaps with_maps(const ChunkParams& params);

template <class Config>
void launch_chunk(const Queue& queue, const ChunkParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
