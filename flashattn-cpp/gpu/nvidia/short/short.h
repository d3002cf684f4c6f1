// The forward kernel for many short sequences, and for small calls. See docs/kernels/short.md.
#pragma once

#include "gpu/device/warp.cuh"
#include "gpu/dispatch/kernel.h"
#include "gpu/nvidia/short/cut.h"

namespace flashattn::gpu::nvidia {

inline constexpr int kShortTile = 64;  // queries, and keys
// The channels of v in one launch.
inline constexpr int kMostShortValues = 256;
// Small calls need split keys and heads over 128. The jars have room for that code only once, in
// the plug-in that has clusters.
inline constexpr bool kTakesSmallCalls = kHasClusters;

// The thread blocks that a multiprocessor's registers hold.
constexpr int short_blocks(int head_size, bool is_featured) {
  if (head_size > 128) return head_size == 256 ? 2 : 1;
  return (head_size == 32 ? 5 : head_size == 64 ? 4 : 3) - (is_featured ? 1 : 0);
}

// In registers. If not, a piece has one tile of them.
constexpr bool holds_queries(int head_size) { return head_size <= 128; }

// The build instantiates each size in both 16-bit types: featured, and up to 128 also plain.
template <Type kElementType, int kSize, bool kHasFeatures>
struct ShortConfig {
  static constexpr Type kType = kElementType;
  static constexpr bool kFeatured = kHasFeatures;  // see Attention::is_featured
  static constexpr int kHeadSize = kSize;
  static constexpr int kValueSize = lesser(kSize, kMostShortValues);
  static constexpr int kBlockKeys = kShortTile;
  static constexpr int kThreads = 128;
  // Per multiprocessor. They hide each other's loads.
  static constexpr int kBlocks = short_blocks(kSize, kFeatured);
  static constexpr bool kHoldsQueries = holds_queries(kSize);
};

// Of a thread block: a tile of queries, and the keys and values that it holds.
constexpr int short_shared_bytes(int head_size, int held_keys) {
  return 2 *
         (head_size * kShortTile + (head_size + lesser(head_size, kMostShortValues)) * held_keys);
}

// It leaves room for the block's static variables.
inline int most_short_bytes(const Queue& queue) { return queue.block_shared_bytes - 1024; }

// The size that a call's heads are padded to.
inline int short_head_size(const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  return size <= 32 ? 32 : size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : 512;
}

struct ShortParams {
  Divisor heads;
  Divisor group;
  ShortCut cut;
  Attention a;
};

template <class Config>
void launch_short(const Queue& queue, const ShortParams& params);

// Why the kernels for short sequences cannot take the sizes or the layout of a call.
Obstacle short_obstacle(const Attention& a);

// `is_short` says whether it beats the plug-in's main kernel on a call's mean lengths.
AttentionKernel short_sequences(bool (*is_short)(const Attention& a));

}  // namespace flashattn::gpu::nvidia
