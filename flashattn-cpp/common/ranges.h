// A mask in linear memory: each query sees the union of a few ranges of keys.
#pragma once

#include "common/views.h"
#include "flashattn.h"

namespace flashattn {

inline constexpr int kMaxRanges = FLASHATTN_MAX_RANGES;

// One query's ranges, as the caller gave them: in any order, and overlapping or empty.
struct RangeRow {
  const int32_t* bounds;
  int64_t range_stride;
  int64_t end_stride;
  int count;

  FA_INLINE Range at(int i) const {
    return {bounds[i * range_stride], bounds[i * range_stride + end_stride]};
  }

  // If so, the query sees nothing, and a fault has to be raised.
  FA_INLINE bool is_bad() const {
    int signs = 0;
    for (int i = 0; i < count; ++i) signs |= at(i).begin | at(i).end;
    return signs < 0;
  }

  FA_INLINE bool contains(int key) const {
    bool found = false;
    for (int i = 0; i < count; ++i) found |= at(i).contains(key);
    return found && !is_bad();
  }
};

struct KeyRanges {
  Rows begins;  // int32, indexed by (sequence, query, head, range)
  int64_t end_stride;
  int count;  // of each query

  FA_INLINE explicit operator bool() const { return begins.data != nullptr; }

  // `query` counts from its sequence's first.
  FA_INLINE RangeRow row(int b, int head, int query) const {
    return {begins.row<const int32_t>(b, query, head), begins.channel_stride, end_stride, count};
  }
};

}  // namespace flashattn
