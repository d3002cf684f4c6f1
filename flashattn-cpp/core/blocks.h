// Validates the blocks of keys that block-sparse attention keeps.
#pragma once

#include "core/arguments.h"
#include "core/attention_inputs.h"

namespace flashattn {

int checked_block_k(int64_t block_k);

// Sets a.kept, if the call has blocks, and lowers most_queries and most_keys to what they cover.
void read_kept_blocks(const AttentionInputs& in, const flashattn_attention_args& args,
                      const Options& options, Device device, Attention& a);

// Lowers a limit on a sequence's tokens to what some blocks hold.
void limit_to_blocks(int& most_tokens, int blocks, int block_tokens);

}  // namespace flashattn
