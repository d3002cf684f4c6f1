// Kernels that gather cache rows shuffle each row's address as one 32-bit number: the offset of its
// head 0, in units of 16 bytes.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu {

// In place of an offset: the row is not to be read.
inline constexpr uint32_t kNoRow = 0xFFFFFFFFU;

// Whether every row of k or v has such an offset, also if it is that of a later `head`.
inline bool row_offsets_fit(const Attention& a, const Rows& rows, int head = 0) {
  const int64_t last = a.pages ? rows.offset(a.pages.count - 1, a.pages.size - 1, head)
                               : rows.offset(a.batch - 1, a.k_tokens - 1, head);
  return last * bytes_of(rows.type) / 16 < kNoRow;
}

}  // namespace flashattn::gpu
