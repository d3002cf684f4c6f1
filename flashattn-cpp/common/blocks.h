// Which blocks of keys each block of queries keeps, in block-sparse attention.
#pragma once

#include "common/divisor.h"
#include "common/views.h"

namespace flashattn {

// One row of a block mask, or one list.
struct KeptRow {
  const void* data;
  int64_t stride;
  int size;
  bool is_list;

  // Of a list. As unsigned, the trailing -1s sort last.
  FA_INLINE uint32_t entry(int i) const { return static_cast<const uint32_t*>(data)[i * stride]; }

  // How many of a list's entries are below a block.
  FA_INLINE int entries_before(int block) const {
    return last_where(size + 1, [&](int n) { return entry(n - 1) < static_cast<uint32_t>(block); });
  }

  // Whatever a list holds, this reads only inside it.
  FA_INLINE bool keeps(int block) const {
    if (!is_list) return block < size && static_cast<const uint8_t*>(data)[block * stride] != 0;
    const int i = entries_before(block);
    return i < size && entry(i) == static_cast<uint32_t>(block);
  }

  // Whether entry i is -1, or a block above its predecessor, which is not -1. Blocks past a
  // sequence's end are allowed, and empty.
  FA_INLINE bool is_in_order(int i) const {
    return entry(i) == UINT32_MAX || (entry(i) <= INT32_MAX && (i == 0 || entry(i - 1) < entry(i)));
  }
};

struct KeptBlocks {
  Rows rows;        // bool or int32, indexed by (sequence, block of queries, head, entry)
  int entries;      // in a row; may be 0
  int row_count;    // blocks of queries that a sequence has room for
  Divisor queries;  // in a block
  Divisor keys;
  Divisor heads;  // neighbouring query heads that share a row: 1, the group or all
  bool present;
  // cu_q, if the rows are packed. Sequence b's then start at starts[b] / queries; for blocks of
  // several queries, the batch stride adds a spare row for each earlier sequence.
  Ints starts;

  FA_INLINE explicit operator bool() const { return present; }
  FA_INLINE bool are_lists() const { return rows.type == Type::kInt32; }

  // Where a sequence's i-th row is, in elements. Bad starts do not lead outside the tensor.
  FA_INLINE int64_t offset(int b, int i, int row_head) const {
    if (starts) {
      const uint32_t packed = static_cast<uint32_t>(starts[b] / queries) + static_cast<uint32_t>(i);
      i = static_cast<int>(lesser<uint32_t>(packed, row_count - 1));
    }
    return rows.offset(b, i, row_head);
  }

  // The row of a query, counted from its sequence's first, in a query head.
  FA_INLINE KeptRow row(int b, int head, int query) const {
    const int64_t first = offset(b, query / queries, head / heads) * bytes_of(rows.type);
    return {static_cast<const uint8_t*>(rows.data) + first, rows.channel_stride, entries,
            are_lists()};
  }
};

}  // namespace flashattn
