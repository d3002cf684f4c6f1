// The step before any tuned kernel that gets a mask, a bias or ranges: it fills in a.survey.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::nvidia {

// Reads the mask, or else the bias, into its cells, and the mask into its bits. If there is no
// other table, it also finds the keys that are seen.
void read_table(const Queue& queue, const Attention& a, bool is_mask);

// Finds the keys that are seen under ranges, or under several tables, and checks the ranges.
void find_seen_keys(const Queue& queue, const Attention& a);

void clear_seen_keys(const Queue& queue, const Attention& a);

}  // namespace flashattn::gpu::nvidia
