// Reads a sequence's pages and parents: checks them, and finds the prefix that it shares with the
// sequence before.
#pragma once

#include "common/tree.h"
#include "gpu/nvidia/chunk/plan.h"

namespace flashattn::gpu::nvidia {

// The least of the block's numbers, in thread 0.
template <int kThreads>
FA_DEVICE int least_in_block(int x) {
  alignas(16) __shared__ int of_warps[kThreads / kLanes];
  x = min_of_lanes(x);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / kLanes] = x;
  __syncthreads();
  return min_of_lanes(of_warps[lane_index() % (kThreads / kLanes)]);
}

// The first keys that every query of a sequence sees, if it is one that shares.
FA_DEVICE int shareable_keys(const ChunkParams& params, const Sequence& s) {
  if (!params.query_counts.contains(s.q_len) || s.q_len > kMostSharingRows / params.group) return 0;
  const Range seen = s.keys_of_all({0, s.q_len});
  if (seen.begin > 0) return 0;
  return params.a.parents ? clamped(s.k_len - s.q_len, 0, seen.end) : seen.end;
}

// The keys up to the first page of this thread's that differs in the two sequences, or is bad.
template <int kThreads>
FA_DEVICE int common_keys(const Pages& pages, int b, int keys) {
  int common = keys;
#pragma unroll 4
  for (int i = threadIdx.x; i < ceil_div(keys, pages.size); i += kThreads) {
    const int page = pages.table.at(b, i);
    if (page != pages.table.at(b - 1, i) || !pages.exists(page))
      common = lesser(common, i * pages.size);
  }
  return common;
}

// The checks read a few pages at a time, and would wait for memory each time.
template <int kThreads>
FA_DEVICE void prefetch_pages(const Pages& pages, int b, const Sequence& s) {
  constexpr int kSector = 32 / sizeof(int32_t);
  const Range keys = pages ? s.seen_keys() : Range{0, 0};
  for (int i = keys.begin / pages.size + kSector * threadIdx.x; i < ceil_div(keys.end, pages.size);
       i += kSector * kThreads) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(&pages.table.at(b, i)));
  }
}

// The whole block makes the call.
template <int kThreads>
FA_DEVICE void inspect(const ChunkParams& params, int b) {
  const Attention& a = params.a;
  const int thread = static_cast<int>(threadIdx.x);
  const Sequence s = read_sequence(a, b);
  prefetch_pages<kThreads>(a.pages, b, s);
  int common = 0;
  if (params.plan.shared_blocks != nullptr && b > 0) {
    const int keys =
        lesser(shareable_keys(params, s), shareable_keys(params, read_sequence(a, b - 1)));
    common = common_keys<kThreads>(a.pages, b, keys);
  }
  int trunk = s.q_len;
  if (params.query_counts.contains(s.q_len)) {
    if (a.parents)
      trunk = tree_of(a.parents, b, s.q_start).measure_trunk(s.q_len, thread, kThreads);
    if (!check_pages(a, b, s, thread, kThreads) | !check_parents(a, b, s, thread, kThreads))
      trunk = -1;
  }
  trunk = least_in_block<kThreads>(trunk);
  if (thread == 0) params.plan.trunks[b] = trunk;
  if (params.plan.shared_blocks == nullptr) return;
  common = least_in_block<kThreads>(common);
  if (thread == 0) params.plan.shared_blocks[b] = common / params.block_keys;
}

}  // namespace flashattn::gpu::nvidia
