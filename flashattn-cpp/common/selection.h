// Validated calls that summarise and select blocks of keys, as back ends receive them.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// fp32, indexed as k is, but with a block in place of a token.
struct Summaries {
  Rows rows;
  Divisor block_keys;

  // That of a whole block. In a paged cache it is null if the block's last page does not exist.
  FA_INLINE float* of(const Attention& a, int b, const Sequence& s, int block, int head) const {
    const Slot last = a.pages.slot(b, s.k_start + (block + 1) * block_keys - 1);
    if (a.pages && !a.pages.exists(last.page)) return nullptr;
    return static_cast<float*>(rows.data) + rows.offset(last.page, last.token / block_keys, head);
  }
};

struct Summarize {
  // Only its keys' side is set, with q_tokens = 0, q_heads = k_heads and no band. Its batch is
  // positive.
  Attention a;
  Ints old_k_len;  // from 0 to k_len
  Rows weights;    // optional, with no batch
  Summaries summaries;
};

// Writes all of a.kept, which are lists with no axis broadcast. A query past its sequence's last,
// or before its first key, takes nothing; the own block of one past the last key is the last block.
struct Select {
  Attention a;  // q is not quantised; there may be no queries, but there is a list
  Summaries summaries;
  int best_blocks;
  int first_blocks;
  int newest_blocks;
  int dense_below;
};

inline constexpr int kMostBestBlocks = 64;

}  // namespace flashattn
