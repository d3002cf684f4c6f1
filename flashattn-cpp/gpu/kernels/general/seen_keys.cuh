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

// Keys or values, like Tokens, of which only those in `seen` are read.
template <class Source>
struct Seen : Source {
  KeyBits seen;

  FA_DEVICE float read(int token, int channel) const {
    return (seen >> token & 1) != 0 ? Source::read(token, channel) : 0.0F;
  }
};

}  // namespace flashattn::gpu::general
