// Which keys of a tile some of its queries see. A tile with none is skipped, and in the others the
// keys that nobody sees are read as 0.
#pragma once

#include "gpu/kernels/general/panels.cuh"
#include "gpu/kernels/general/scoring.cuh"

namespace flashattn::gpu::general {

// A bit for each key of a tile.
using KeyBits = uint64_t;

// For a tile of up to 64 x 64, whose queries and keys exist. It may set bits too many. The whole
// block calls.
FA_DEVICE KeyBits seen_keys(const Attention& a, int b, int head, Range queries, Range keys) {
  constexpr int kWarps = kThreads / kLanes;
  __shared__ LaneMask of_warps[kWarps];
  const auto thread = static_cast<int>(threadIdx.x);
  if (keeps_none(a, b, head, queries, keys)) return 0;
  if (!a.has_tables()) return ~KeyBits{0};

  const int key = keys.begin + thread % kSpan;
  const Range own{queries.begin + thread / kSpan, queries.end};
  const LaneMask shown =
      ballot(key < keys.end && tables_show_any(a, b, head, own, key, kThreads / kSpan));
  __syncthreads();
  if (thread % kLanes == 0) of_warps[thread / kLanes] = shown;
  __syncthreads();
  KeyBits bits = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    bits |= KeyBits{of_warps[warp]} << (warp * kLanes % kSpan);
  }
  return bits;
}

// Narrows `keys` to those that the ranges of up to kRows queries span, and checks these ranges. The
// whole warp calls.
FA_DEVICE Range within_ranges(const Attention& a, const Sequence& sequence, int b, int head,
                              Range queries, Range keys) {
  static_assert(kRows <= kLanes);
  if (!a.ranges || sequence.k_len == 0) return keys;
  uint32_t begin = keys.end;
  uint32_t end = 0;
  if (const int query = queries.begin + lane_index(); query < queries.end) {
    const RangeRow row = a.ranges.row(b, head, query);
    if (row.is_bad()) a.faults->raise(Fault::kRanges, b);
    for (int i = 0; i < row.count && !row.is_bad(); ++i) {
      if (row.at(i).size() == 0) continue;
      begin = lesser<uint32_t>(begin, row.at(i).begin);
      end = greater<uint32_t>(end, row.at(i).end);
    }
  }
  return overlap(keys,
                 {static_cast<int>(min_of_lanes(begin)), static_cast<int>(max_of_lanes(end))});
}

// Keys or values, like Tokens, of which only those in `seen` are read.
template <class Source>
struct Seen : Source {
  KeyBits seen;

  FA_DEVICE float read(int token, int channel) const {
    return (seen >> token & 1) != 0 ? Source::read(token, channel) : 0.0F;
  }
};

}  // namespace flashattn::gpu::general
