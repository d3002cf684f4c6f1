// The mma.sync kernels that serve every NVIDIA plug-in.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/selection/selection.h"

namespace flashattn::gpu::nvidia {

AttentionKernel decode();
// The same kernel for whole prompts, over a quantised cache that no forward kernel reads.
AttentionKernel decode_prompts();

// Over lists of single queries, regrouped by block of keys so that tiles are dense.
AttentionKernel regrouped_forward();
BackwardKernel regrouped_backward();

// For `precision` int8 and fp8: quantises q, k and v into the workspace, for an 8-bit kernel.
AttentionKernel quantize_for_precision();

AttentionKernel probabilities();

TileSelector tile_selector();

}  // namespace flashattn::gpu::nvidia
