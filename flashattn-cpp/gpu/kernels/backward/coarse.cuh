// Helpers of the "refine" kernels, which recompute row_max and row_sum where an lse is_coarse.
#pragma once

#include "common/shards.h"
#include "gpu/device/grid.h"
#include "gpu/kernels/backward/work.h"
#include "gpu/math/visibility.cuh"

namespace flashattn::gpu {

// Most calls have no such row, so the grid is small and ends after one read in each thread.
inline Grid refining_grid(const Queue& queue, const BackwardWork& work, int threads,
                          int shared_bytes = 0) {
  return {clamped(work.most_units(), 1, 4 * queue.multiprocessors), threads, shared_bytes};
}

// Calls refine(index) for the block's units that have such rows. Units are dealt round-robin.
template <class Refine>
FA_DEVICE void for_each_coarse_unit(const BackwardWork& work, const Refine& refine) {
  const int units = work.units();
  const auto step = static_cast<int>(gridDim.x);
  const int span = step * static_cast<int>(blockDim.x);
  for (auto first = static_cast<int>(blockIdx.x); first < units; first += span) {
    const int own = first + step * static_cast<int>(threadIdx.x);
    if (!any_thread(own < units && work.coarse_units[own])) continue;
    for (int index = first; index < lesser(first + span, units); index += step) {
      if (work.coarse_units[index]) refine(index);
    }
  }
}

// The largest magnitude in every `step`-th channel of a row, from `first` on.
FA_DEVICE float largest_in(const Rows& t, int b, int token, int head, int channels, int first,
                           int step) {
  const int64_t row = t.offset(b, token, head);
  float largest = 0;
  for (int c = first; c < channels; c += step) {
    largest = fmaxf(largest, fabsf(load_float(t.data, t.type, row + c * t.channel_stride)));
  }
  return largest;
}

// The largest magnitude in the keys that a unit sees. The whole block calls.
template <int kThreads>
FA_DEVICE float largest_key(const Attention& a, const Unit& unit) {
  __shared__ float of_warps[kThreads / kLanes];
  const Range keys = unit.sequence.keys_of_any(unit.queries);
  float own = 0;
#pragma unroll 1
  for (int key = keys.begin + static_cast<int>(threadIdx.x) / kLanes; key < keys.end;
       key += kThreads / kLanes) {
    if (!tables_show_any(a, unit.batch, unit.head, unit.queries, key)) continue;
    own = fmaxf(own, largest_in(a.k, unit.batch, unit.sequence.k_start + key, unit.head / a.group(),
                                a.head_size, lane_index(), kLanes));
  }
  const float of_warp = largest_magnitude(own);
  if (lane_index() == 0) of_warps[threadIdx.x / kLanes] = of_warp;
  __syncthreads();
  return largest_magnitude(of_warps[lane_index() % (kThreads / kLanes)]);
}

// Replaces a unit's coarse lses with SplitLse::measured, one thread per row. `states` holds the
// recomputed states, in shared memory.
template <int kThreads>
FA_DEVICE void split_coarse_lse(const BackwardWork& work, int index, const Unit& unit,
                                const SoftmaxState* states) {
  const Attention& a = work.call.a;
  const int row = static_cast<int>(threadIdx.x);
  SplitLse* const stored = work.split_lse_of(index) + row;
  const float lse = row < unit.queries.size() ? stored->row_max : 0.0F;
  const bool coarse = !work.call.has_merged_lse && is_coarse(a.q.type, lse);
  __syncthreads();
  const SplitLse own = coarse ? SplitLse::measured(a, unit.head, states[row]) : SplitLse{};
  const auto falls_short = [&](float partial_sum) {
    return coarse && is_of_more_keys(a.q.type, lse, own.row_max, own.log_sum, partial_sum);
  };
  float partial_sum = 0;
  // The exact test reads the keys again, so it runs only if the cheap one fails.
  if (any_thread(falls_short(0))) {
    const float key = largest_key<kThreads>(a, unit);
    const float query =
        coarse ? largest_in(a.q, unit.batch, unit.token(row), unit.head, a.head_size, 0, 1) : 0.0F;
    partial_sum = partial_sum_of(query, key, a.scale, a.head_size);
  }
  if (coarse && !falls_short(partial_sum)) *stored = own;
}

}  // namespace flashattn::gpu
