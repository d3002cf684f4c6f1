// The kernels that gather a cache's rows.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu::nvidia {

// Rows are gathered in blocks, from a key that is a multiple of this. Every main loop's divides it.
inline constexpr int kGatherKeys = 128;

// Whether keys and values are copied as they are, and not widened.
inline bool keeps_codes(const Attention& a) { return is_quantised(a.q.type); }

// The sequences' blocks are numbered in one range. Round n takes those whose first lies in the n-th
// `quota`, and so needs room for that and one sequence more.
struct Gather {
  Attention a;
  int least_queries;  // of a sequence that is gathered
  int rounds;
  int quota;
  int room;

  // For each sequence. The first three are the gathered call's lengths and cu_k.
  int* q_len;
  int* k_len;
  int* k_start;
  int* blocks_through;  // those of the round, up to its last
  int* rest_q_len;      // 0, unless it is left to the kernels that read the cache itself
  uint8_t* k;
  uint8_t* v;
};

void launch_gather(const Queue& queue, const Gather& gather, int round);

}  // namespace flashattn::gpu::nvidia
