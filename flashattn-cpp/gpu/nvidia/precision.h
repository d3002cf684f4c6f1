// Where `precision` int8 and fp8 put the scales that they make for the 8-bit kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia {

// What the 8-bit kernel adds to a sequence's query or key before it asks for its scale. `start` is
// the sequence's q_start or k_start. A caller's scales have room for the longest sequence in each;
// those of `precision` follow the tokens instead, since the host does not know the longest.
FA_INLINE int scale_origin(const Attention& a, const BlockScales& scales, int start) {
  return a.product_offsets.data != nullptr ? start - start % scales.block : 0;
}

}  // namespace flashattn::gpu::nvidia
