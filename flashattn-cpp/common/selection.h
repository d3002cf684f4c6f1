// Validated calls that summarise and select blocks of keys, as back ends receive them.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// fp32, indexed as k is, but with a block in place of a token.
struct Summaries {
  Rows rows;
  Divisor block_keys;

  // A whole block's summary; null if the block's last page does not exist.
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

// The index-th run of some number of queries in sequence b. It may lie outside the sequence.
struct QueryRun {
  int b;
  int index;
};

// Writes all of a.kept: lists, with no axis broadcast. A query past its sequence's end, or before
// its first key, selects nothing. One past the last key has the last block as its own.
struct Select {
  Attention a;  // q is not quantised; there may be no queries, but there is a list
  Summaries summaries;
  int best_blocks;
  int first_blocks;
  int newest_blocks;
  int dense_below;

  // The work is a grid of lines() by runs() of `size` queries. A line is a sequence of up to
  // `queries`; packed lists have one line, whose runs are laid out as their rows are.
  FA_INLINE int lines() const { return a.kept.starts ? 1 : a.batch; }

  FA_INLINE int runs(int queries, int size) const {
    return a.kept.starts ? a.q_tokens / size + (size > 1 ? a.batch : 0) : ceil_div(queries, size);
  }

  // runs(), where each run is one list.
  FA_INLINE int list_runs() const {
    return a.kept.starts ? runs(0, a.kept.queries) : a.kept.row_count;
  }

  // With bad offsets, a packed line may miss runs of any sequence.
  FA_INLINE QueryRun locate(int line, int run, int size) const {
    if (!a.kept.starts) return {line, run};
    const auto first = [&](int b) {
      return clamped(a.kept.starts[b], 0, a.q_tokens) / size + (size > 1 ? b : 0);
    };
    const int b = last_where(a.batch, [&](int i) { return first(i) <= run; });
    return {b, lesser(run - first(b), a.q_tokens / size)};
  }
};

inline constexpr int kMostBestBlocks = FLASHATTN_MAX_BEST_BLOCKS;

}  // namespace flashattn
