// The forward kernel for many short sequences. See docs/kernels/short.md.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::nvidia {

inline constexpr int kShortTile = 64;  // queries, and keys

// The build instantiates each size in both 16-bit types, plain and featured.
template <Type kElementType, int kSize, bool kHasFeatures>
struct ShortConfig {
  static constexpr Type kType = kElementType;
  static constexpr bool kFeatured = kHasFeatures;  // see Attention::is_featured
  static constexpr int kHeadSize = kSize;
  static constexpr int kValueSize = kSize;
  static constexpr int kBlockKeys = kShortTile;
  static constexpr int kThreads = 128;
  // Per multiprocessor. They hide each other's loads.
  static constexpr int kBlocks = (kSize == 32 ? 5 : kSize == 64 ? 4 : 3) - (kFeatured ? 1 : 0);
};

constexpr int most_held_keys(int head_size) { return head_size <= 64 ? 256 : 128; }

// Of a thread block: a tile of queries, and the keys and values that it holds.
constexpr int short_shared_bytes(int head_size, int held_keys) {
  return 2 * head_size * (kShortTile + 2 * held_keys);
}

// The size that a call's heads are padded to, if they are at most 128.
inline int short_head_size(const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  return size <= 32 ? 32 : size <= 64 ? 64 : 128;
}

// A thread block takes a piece of a sequence's queries, in one head.
struct ShortParams {
  Attention a;
  Divisor heads;
  Divisor group;
  Divisor pieces;  // of a sequence. One that has more is left to a later kernel
  int piece_queries;
  int held_keys;  // a multiple of the tile
};

template <class Config>
void launch_short(const Queue& queue, const ShortParams& params);

// `is_short` says whether it beats the plug-in's main kernel on a call's mean lengths.
AttentionKernel short_sequences(bool (*is_short)(const Attention& a));

}  // namespace flashattn::gpu::nvidia
