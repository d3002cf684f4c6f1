// `precision` int8 and fp8: quantises q, k and v into the workspace, for the 8-bit kernel.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu::nvidia {

// Whether a prompt allows that, and the plug-in's 8-bit kernel would take it.
bool quantizes_first(const Attention& a);

void plan_quantized(const Queue& queue, const Attention& a, flashattn_plan& plan);
void run_quantized(const Queue& queue, const Attention& a, Workspace workspace);

// What the 8-bit kernel adds to a sequence's query or key before it asks for its scale. `start` is
// the sequence's q_start or k_start. A caller's scales have room for the longest sequence in each;
// those of `precision` follow the tokens instead, since the host does not know the longest.
FA_INLINE int scale_origin(const Attention& a, const BlockScales& scales, int start) {
  return a.product_offsets.data != nullptr ? start - start % scales.block : 0;
}

}  // namespace flashattn::gpu::nvidia
