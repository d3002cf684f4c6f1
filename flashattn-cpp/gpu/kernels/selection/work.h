// The parameters of top-k block selection. A row is one query in one head, and its "picks" are its
// best-scoring key blocks.
#pragma once

#include <cinttypes>

#include "common/backend.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

inline constexpr int kStepBlocks = 32;  // that a warp scores at a time

struct SelectWork : Select {
  // Sequences with up to this many queries are scored into `scores`, in fp32.
  int few_queries;
  int most_blocks;  // whole ones, in a sequence
  float* scores;    // [sequence, few_queries, head, most_blocks]

  // [sequence, picked_queries, head, best_blocks], or by q's tokens if picked_queries is 0. They
  // are in no order, and -1 where a row has too few.
  int* picks;
  int picked_queries;

  // Longer sequences are scored on tensor cores if this is not 0. It is the head size, rounded up.
  int packed_size;
  int packed_steps;  // that a sequence has room for, unless the keys are ragged
  uint4* packed;
  // Whether the tensor-core kernel writes lists instead of picks, as each list is one row's. It
  // then also writes the empty lists past the first few_queries, unless lists are packed.
  bool tiles_write_lists;

  FA_INLINE int64_t first_score(int b, int query, int head) const {
    return ((int64_t{b} * few_queries + query) * a.q_heads + head) * most_blocks;
  }

  FA_INLINE int* picks_of(int b, const Sequence& s, int query, int head) const {
    const int64_t first = picked_queries > 0 ? int64_t{b} * picked_queries : s.q_start;
    return picks + ((first + query) * a.q_heads + head) * best_blocks;
  }

  // The index of a sequence's first step in a head's packed summaries.
  FA_INLINE int64_t first_step(int b, const Sequence& s) const {
    return a.cu_k ? int64_t{b} + s.k_start / summaries.block_keys / kStepBlocks
                  : int64_t{b} * packed_steps;
  }

  // The block that holds the query's own position, or -1 if it sees no key.
  FA_INLINE int own_block(const Sequence& s, int query) const {
    const int64_t position = query + diagonal_of(a, s.q_len, s.k_len);
    if (query < 0 || query >= s.q_len || s.k_len == 0 || position < 0) return -1;
    return static_cast<int>(lesser<int64_t>(position, s.k_len - 1)) / summaries.block_keys;
  }

  // How many blocks a query scores, from the first on. It never falls as the query rises.
  FA_INLINE int candidates(const Sequence& s, int query) const {
    return s.k_len < dense_below ? 0 : greater(own_block(s, query), 0);
  }

  // Null, and a fault, if its page is bad.
  FA_INLINE const float* summary(int b, const Sequence& s, int block, int key_head) const {
    const float* found = summaries.of(a, b, s, block, key_head);
    if (found == nullptr) a.faults->raise(Fault::kPageTable, b);
    return found;
  }
};

// The blocks that some queries take whatever the scores: [0, first_end) and, not before that,
// `newest`. Picks add to a list only between the two.
struct FixedBlocks {
  int first_end;
  Range newest;

  FA_INLINE FixedBlocks(const Select& call, const Sequence& s, int lowest_own, int highest_own) {
    const int end = highest_own + 1;
    first_end = s.k_len < call.dense_below ? end : lesser(call.first_blocks, end);
    newest = {clamped(greater(lowest_own, 0) + 1 - call.newest_blocks, first_end, end), end};
  }
};

// A list that is being written. What it has no room for is dropped.
struct ListWriter {
  int* data;
  int64_t stride;
  int size;

  FA_INLINE ListWriter(const KeptBlocks& kept, int b, int row, int list_head)
      : data(static_cast<int*>(kept.rows.data) + kept.offset(b, row, list_head)),
        stride(kept.rows.channel_stride),
        size(kept.entries) {}

  FA_INLINE void put(int i, int block) const {
    if (i < size) data[i * stride] = block;
  }

  // Ends a list that has `count` entries. The caller is thread `first` of `step`.
  FA_INLINE void finish(int count, const FixedBlocks& fixed, int first = 0, int step = 1) const {
    for (int i = first; i < fixed.first_end; i += step) put(i, i);
    for (int i = first; i < size - count; i += step) {
      put(count + i, i < fixed.newest.size() ? fixed.newest.begin + i : -1);
    }
  }
};

// The grid size for `count` rows or lists, with `per_block` in each block.
inline int blocks_for(int64_t count, int per_block) {
  const int64_t blocks = ceil_div<int64_t>(count, per_block);
  FA_REQUIRE(blocks <= INT32_MAX,
             "block_lists needs %" PRId64 " thread blocks; expected 2^31 - 1 at most", blocks);
  return static_cast<int>(blocks);
}

// Fills in `scores`.
void score_few(const Queue& queue, const SelectWork& work);

// Picks for the first `queries` queries of the sequences that the TileSelector does not take.
void pick_rows(const Queue& queue, const SelectWork& work, int queries);

// Writes the lists that the TileSelector does not.
void unite(const Queue& queue, const SelectWork& work);

}  // namespace flashattn::gpu
