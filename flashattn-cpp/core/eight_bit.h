// Validates what only 8-bit attention has, and what the quantiser shares with it.
#pragma once

#include "core/arguments.h"
#include "core/attention_inputs.h"

namespace flashattn {

// Requires a tensor of int8, e4m3 or e5m2.
void require_eight_bits(const Tensor& t, const char* why = "");

// scale_block, or 0 if it is not set.
int read_scale_block(const Options& options, int64_t tokens);

// Requires the blocks on axis 1 of `scales` to cover `tokens`.
void require_blocks(const Tensor& scales, int block, int tokens);

// Checks the types of an 8-bit q and of its k and v, and that there are no zero points.
void check_eight_bit_types(const AttentionInputs& in);

// Reads the scales of an 8-bit q and of its k and v. Lowers most_queries and most_keys to what
// their blocks cover.
void read_block_scales(const AttentionInputs& in, int block, Device device, Attention& a);

}  // namespace flashattn
