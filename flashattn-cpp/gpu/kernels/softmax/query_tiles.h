// How a product of a softmax with values is divided among blocks.
#pragma once

#include "common/sequence.h"
#include "common/softmax.h"

namespace flashattn::gpu::online {

// Some queries and some channels of one head.
struct QueryTile {
  int batch;
  int head;
  Range queries;
  Range channels;
};

// Tiles that read the same scores are neighbours, then those that read the same values. A head's
// last queries come first, since they see the most.
template <int kQueries, int kChannels>
struct QueryTiles {
  static int64_t count(const SoftmaxMatmul& call) {
    return int64_t{call.batch} * call.q_heads * down(call) * across(call);
  }

  FA_INLINE static QueryTile locate(const SoftmaxMatmul& call, int64_t index) {
    const auto next = [&index](int extent) {
      const auto digit = static_cast<int>(index % extent);
      index /= extent;
      return digit;
    };
    const int channel = next(across(call)) * kChannels;
    const int query = (down(call) - 1 - next(down(call))) * kQueries;
    const int head = next(call.q_heads);
    return {static_cast<int>(index),
            head,
            {query, lesser(query + kQueries, call.queries)},
            {channel, lesser(channel + kChannels, call.value_size)}};
  }

 private:
  FA_INLINE static int down(const SoftmaxMatmul& call) { return ceil_div(call.queries, kQueries); }

  FA_INLINE static int across(const SoftmaxMatmul& call) {
    return greater(ceil_div(call.value_size, kChannels), 1);
  }
};

}  // namespace flashattn::gpu::online
