// What one pass over a call's tables (mask, bias and ranges) has found. A GPU's tuned kernels read
// this instead of the mask. See docs/kernels/masks.md.
#pragma once

#include "common/divisor.h"
#include "common/views.h"

namespace flashattn {

// A finite bias below this is "low": its key has a weight of exactly 0 beside any key that is
// "high". Floats this large are 2^76 apart, which only a score beyond 10^22 could make up for.
inline constexpr float kLowBias = -0x1p100F;

// Its tensors have stride 0 on the axes along which nothing differs.
struct Survey {
  static constexpr int kCell = 64;   // a cell's queries, and its keys
  static constexpr int kSpan = 128;  // the keys whose bits lie together

  // What is true of some score in a cell. A mask's visible keys are high.
  enum Finding : uint8_t {
    kHigh = 1,
    kLow = 2,
    kChanged = 4,     // it is hidden, or has a bias other than 0
    kUnanchored = 8,  // its query may have no high key in the cell
  };

  // The core sets these three. A sequence has at most so many queries and keys, and neither is 0.
  int queries;
  int keys;
  void* prepared;  // optional: the caller's copy of a back end's findings, in that one's own form

  // Findings, indexed by (sequence, row of cells, head, column of cells). Each is there if its
  // table is.
  Rows mask_cells, bias_cells;
  // The mask as words of 32 keys, indexed by (sequence, query, head, span).
  Rows mask_bits;
  // Words of 32 keys, indexed by (sequence, 0, key head, word): those that any query sees. The
  // others may hold NaN.
  Rows seen;
  int64_t seen_size;  // in words
  // cu_k, if the keys are ragged. A sequence's words then begin at its first key's span, plus one
  // span for each earlier sequence.
  Ints key_starts;
  int key_tokens;
  Divisor group;

  FA_INLINE explicit operator bool() const { return seen.data != nullptr; }

  FA_INLINE static uint8_t& cell(const Rows& cells, int b, int head, int query, int key) {
    return cells.row<uint8_t>(b, static_cast<uint32_t>(query) / kCell,
                              head)[static_cast<uint32_t>(key) / kCell];
  }

  FA_INLINE uint32_t& mask_word(int b, int head, int query, uint32_t key) const {
    return mask_bits.row<uint32_t>(b, query,
                                   head)[key / kSpan * mask_bits.channel_stride + key % kSpan / 32];
  }

  FA_INLINE uint32_t* seen_words(int b, int key_head) const {
    const int span = key_starts ? clamped(key_starts[b], 0, key_tokens) / kSpan : 0;
    return seen.row<uint32_t>(b, 0, key_head) + int64_t{span} * (kSpan / 32);
  }

  FA_INLINE bool is_seen(int b, int key_head, uint32_t key) const {
    return (seen_words(b, key_head)[key / 32] >> (key % 32) & 1) != 0;
  }
};

}  // namespace flashattn
