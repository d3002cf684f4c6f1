// Describes a tensor to the TMA unit.
#pragma once

#include <cuda.h>

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

// TMA moves a tile in panels of 128 bytes a row, the width of its widest swizzle.
inline constexpr int kPanelColumns = 64;

struct Extents {
  int batch;
  int tokens;
  int heads;
  int channels;
};

// Why TMA cannot address the tensor, worded to follow its name; null if it can.
const char* tma_obstacle(const Rows& rows, int tokens);

// Maps (channel, token, head, batch), in boxes of one panel of `box_tokens` rows. Reads past an end
// give 0, and writes there are dropped. An axis of stride 0 has only the coordinate 0.
// 8-bit channels count in pairs.
CUtensorMap make_tensor_map(const Rows& rows, Extents extents, int box_tokens);

// Whether the call has a bias that TMA can address. In its map, a number in fp32 is two channels.
bool can_map_bias(const Attention& a);
CUtensorMap make_bias_map(const Attention& a, int box_queries);

// The rows in a box of that map. A bias that is the same for all queries has only one.
FA_INLINE int bias_rows(const Attention& a, int box_queries) {
  return a.bias.token_stride != 0 ? box_queries : 1;
}

}  // namespace flashattn::gpu::nvidia::sm90
