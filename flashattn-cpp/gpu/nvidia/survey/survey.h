// The step before any tuned kernel that gets a mask, a bias or ranges: it fills in a.survey.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::nvidia {

// The most queries and keys that a sequence of the call can have. Neither is 0.
inline int surveyed_queries(const Attention& a) { return clamped(a.most_queries, 1, a.q_tokens); }
inline int surveyed_keys(const Attention& a) { return greater(lesser(a.most_keys, a.k_tokens), 1); }

// Reads the mask, or else the bias, into its cells, and the mask into its bits. If there is no
// other table, it also finds the keys that are seen.
void read_table(const Queue& queue, const Attention& a, bool is_mask);

// Finds the keys that are seen under ranges, or under several tables, and checks the ranges.
void find_seen_keys(const Queue& queue, const Attention& a);

void clear_seen_keys(const Queue& queue, const Attention& a);

}  // namespace flashattn::gpu::nvidia
