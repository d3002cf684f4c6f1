// The rows of q that belong to no sequence: those past q_len, or outside a ragged q's offsets.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// The entries of q's batch axis. A ragged q has one.
FA_INLINE int q_entries(const Attention& a) { return a.cu_q ? 1 : a.batch; }

// The tokens of a ragged tensor from its first sequence to its last.
FA_INLINE Range tokens_in_use(Ints offsets, int batch, int tokens) {
  const int begin = clamped(offsets[0], 0, tokens);
  return {begin, clamped(offsets[batch], begin, tokens)};
}

// The tokens of one of q's entries that are not padding.
FA_INLINE Range queries_in_use(const Attention& a, int entry) {
  return a.cu_q ? tokens_in_use(a.cu_q, a.batch, a.q_tokens) : read_queries(a, entry);
}

// Threads may divide the channels by `first` and `step`.
FA_INLINE void clear_row(const Rows& t, int entry, int token, int head, int channels, int first = 0,
                         int step = 1) {
  const int64_t row = t.offset(entry, token, head);
  for (int c = first; c < channels; c += step) {
    store_float(t.data, t.type, row + c * t.channel_stride, 0);
  }
}

// A row of padding sees nothing, not even a sink.
FA_INLINE void blank_statistics(const Attention& a, int entry, int token, int head) {
  if (a.lse.data != nullptr) *a.lse.row<float>(entry, token, head) = -kInfinity;
  if (a.row_max.data == nullptr) return;
  *a.row_max.row<float>(entry, token, head) = -kInfinity;
  *a.row_sum.row<float>(entry, token, head) = 0;
}

}  // namespace flashattn
