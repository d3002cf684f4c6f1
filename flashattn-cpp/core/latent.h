// Validates what latent attention adds to a call: v_from_k, q_rotary and indices.
#pragma once

#include "core/arguments.h"
#include "core/attention_inputs.h"

namespace flashattn {

// Refuses the tensors that v_from_k excludes, or those that need it if it is not set.
void check_latent_tensors(const AttentionInputs& in, const Options& options);

// Makes the keys serve as values, and adds q_rotary to the queries. `a` has q and the cache.
void read_latent(const AttentionInputs& in, int64_t v_from_k, Device device, Attention& a);

void read_indices(const AttentionInputs& in, const Options& options, Device device, Attention& a);

// For something that depends on a key's position, in a call with indices.
void refuse_with_indices(bool is_set, const char* name);

}  // namespace flashattn
