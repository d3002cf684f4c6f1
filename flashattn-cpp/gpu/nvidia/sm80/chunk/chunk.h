// The instantiations of the mma.sync kernel for chunks: the forward kernel's main loop.
#pragma once

#include "gpu/nvidia/chunk/plan.h"
#include "gpu/nvidia/sm80/forward/forward.h"

namespace flashattn::gpu::nvidia::sm80 {

// The entries of kForwardShapes that CMakeLists.txt builds, with options where forward has them.
constexpr bool has_chunks(const ForwardShape& shape) {
  return shape.has_featured || shape.head_size == 128;
}

template <Type kElementType, int kShapeIndex, bool kOptions>
using ChunkConfig = ForwardConfig<kElementType, kShapeIndex, kOptions>;

template <class Config>
void launch_chunk(const Queue& queue, const ChunkParams& params);

}  // namespace flashattn::gpu::nvidia::sm80
