// How the quantiser divides a tensor among blocks and threads.
#pragma once

#include "common/quantize.h"
#include "gpu/device/warp.cuh"
#include "gpu/dispatch/obstacle.h"

namespace flashattn::gpu::quantizer {

// A thread holds a "piece" of kPieceChannels adjacent channels for each of kHeldRows tokens. What a
// block holds at once is a tile.
inline constexpr int kPieceChannels = 16;
inline constexpr int kHeldRows = 4;
inline constexpr int kMostThreads = 512;

// log2 of the threads per row.
inline int across_log2(int channels) {
  int power = 0;
  while (kPieceChannels << power < channels) ++power;
  return power;
}

// The threads needed to hold `tokens` at once, up to a block's limit.
inline int threads_for(int tokens, int channels) {
  const int64_t threads = int64_t{tokens / kHeldRows} << across_log2(channels);
  return static_cast<int>(lesser<int64_t>(round_up<int64_t>(threads, kLanes), kMostThreads));
}

inline int tile_tokens(int threads, int channels) {
  return kHeldRows * threads >> across_log2(channels);
}

// Whether pieces of the input and of the codes can be moved 16 bytes at a time.
inline bool moves_vectors(const Quantize& z) {
  return z.input.type != Type::kFp32 && z.channels % kPieceChannels == 0 &&
         alignment_obstacle(z.input) == nullptr && alignment_obstacle(z.codes) == nullptr;
}

// A launch's grid: each head of each sequence gets `parts` blocks, which take tokens round-robin.
struct Cut {
  static constexpr int kMostBlocks = 1 << 29;  // and the most heads that a call has in all

  Cut(const Quantize& z, int wanted_parts)
      : heads(z.heads), across_log2(quantizer::across_log2(z.channels)) {
    const int64_t all_heads = int64_t{z.batch} * z.heads;
    parts = static_cast<int>(clamped<int64_t>(wanted_parts, 1, kMostBlocks / all_heads));
    blocks = static_cast<int>(all_heads * parts);
  }

  // One part per `span` tokens. Ragged sequences get the parts of an average one, but enough that a
  // single long one can fill the GPU.
  static Cut every(int span, const Quantize& z) {
    constexpr int64_t kPlentyBlocks = 8192;
    const int most = ceil_div(z.tokens, span);
    if (!z.offsets) return {z, most};
    const auto plenty = static_cast<int>(kPlentyBlocks / z.batch / z.heads);
    return {z, lesser(greater(ceil_div(most, z.batch), plenty), most)};
  }

  Divisor heads;
  int across_log2;
  Divisor parts;
  int blocks;
};

// A contiguous tensor of [batch, heads, tokens, channels].
inline Rows packed(void* data, Type type, int batch, int tokens, int heads, int channels) {
  const auto stride = [](int extent, int64_t step) { return extent > 1 ? step : 0; };
  const int64_t head = int64_t{tokens} * channels;
  return {data,
          type,
          stride(batch, head * heads),
          stride(tokens, channels),
          stride(heads, head),
          stride(channels, 1)};
}

}  // namespace flashattn::gpu::quantizer
