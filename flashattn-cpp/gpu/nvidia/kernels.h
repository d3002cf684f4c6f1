// The mma.sync kernels that serve every NVIDIA plug-in.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/selection/selection.h"

namespace flashattn::gpu::nvidia {

inline bool has_quantised_cache(const Attention& a) {
  return is_quantised(a.k.type) || is_quantised(a.v.type);
}

// For a mask, a bias or ranges. The tuned kernels rely on it, so it stands first in each list.
AttentionKernel survey();
BackwardKernel backward_survey();

AttentionKernel decode();
// The same kernel for any number of queries, over a quantised cache that is not gathered.
AttentionKernel decode_prompts();

// Over lists of single queries, regrouped by block of keys so that tiles are dense.
AttentionKernel regrouped_forward();
BackwardKernel regrouped_backward();

// Copy the tensors whose rows no tuned kernel can move into the workspace, and back.
AttentionKernel repack();
BackwardKernel repack_backward();

// For head sizes over 256. Each takes longer sequences than the one before.
AttentionKernel wide_decode();
AttentionKernel wide_chunk();
AttentionKernel wide_forward();
BackwardKernel wide_backward();

AttentionKernel probabilities();

TileSelector tile_selector();

// For an fp32 q, whose numbers they split into two of fp16.
namespace fp32 {
AttentionKernel forward();
AttentionKernel decode();
BackwardKernel backward();
}  // namespace fp32

}  // namespace flashattn::gpu::nvidia
