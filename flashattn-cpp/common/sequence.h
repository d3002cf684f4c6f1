// Where a sequence's tokens lie, and which keys each of its queries sees.
#pragma once

#include "common/attention.h"

namespace flashattn {

// Query i of sequence b is q's row (b, q_start + i), and key j is in the slot
// pages.slot(b, k_start + j).
struct Sequence {
  int q_start;
  int q_len;
  int k_start;
  int k_len;
  // Query i sees those of the keys [i + band_begin, i + band_end) that exist.
  int band_begin;
  int band_end;
  // If `chunk` is not 0, it sees only keys in the chunk of its position, i - q_len + end_position.
  // end_position is clamped, but only where no chunk has both queries and keys.
  uint32_t chunk;
  uint32_t end_position;

  // Both ends are monotonic in the query.
  FA_INLINE Range keys_of(int query) const {
    const Range band{clamped(query + band_begin, 0, k_len), clamped(query + band_end, 0, k_len)};
    if (chunk == 0) return band;
    const int64_t position = int64_t{end_position} + (query - q_len);
    if (position < 0) return {0, 0};
    return within_chunk(band, position - static_cast<uint32_t>(position) % chunk, k_len);
  }

  // The queries that see an existing key. Both ends are monotonic in the key.
  FA_INLINE Range queries_of(int key) const {
    const Range band{clamped(key + 1 - band_end, 0, q_len),
                     clamped(key + 1 - band_begin, 0, q_len)};
    if (chunk == 0) return band;
    return within_chunk(band, int64_t{key} - key % chunk + q_len - end_position, q_len);
  }

  // The keys that at least one of the queries sees. `queries` is not empty.
  FA_INLINE Range keys_of_any(Range queries) const {
    return {keys_of(queries.begin).begin, keys_of(queries.end - 1).end};
  }

  // Likewise for all of its queries, if it has any.
  FA_INLINE Range seen_keys() const { return q_len > 0 ? keys_of_any({0, q_len}) : Range{0, 0}; }

  // The keys that all of the queries see, and that therefore need no mask.
  FA_INLINE Range keys_of_all(Range queries) const {
    return {keys_of(queries.end - 1).begin, keys_of(queries.begin).end};
  }

  // Likewise for keys that exist.
  FA_INLINE Range queries_of_any(Range keys) const {
    return {queries_of(keys.begin).begin, queries_of(keys.end - 1).end};
  }

  FA_INLINE Range queries_of_all(Range keys) const {
    return {queries_of(keys.end - 1).begin, queries_of(keys.begin).end};
  }

 private:
  FA_INLINE Range within_chunk(Range band, int64_t first, int count) const {
    return {greater(band.begin, static_cast<int>(clamped<int64_t>(first, 0, count))),
            lesser(band.end, static_cast<int>(clamped<int64_t>(first + chunk, 0, count)))};
  }
};

// The tokens that `offsets` gives to sequence b; none, and a fault, if they are out of bounds.
FA_INLINE Range checked_tokens(Ints offsets, int b, int tokens, Faults* faults, Fault fault) {
  if (!offsets) return {0, tokens};
  const Range range{offsets[b], offsets[b + 1]};
  if (0 <= range.begin && range.begin <= range.end && range.end <= tokens) return range;
  faults->raise(fault, b);
  return {0, 0};
}

// Likewise for a sequence's first lengths[b] tokens.
FA_INLINE Range checked_prefix(Ints lengths, int b, int tokens, Faults* faults, Fault fault) {
  const int length = lengths[b];
  if (0 <= length && length <= tokens) return {0, length};
  faults->raise(fault, b);
  return {0, 0};
}

// Only a call that a back end has prepared has both cu_q and q_len, which then shortens sequences.
FA_INLINE Range read_queries(const Attention& a, int b) {
  const Range all = checked_tokens(a.cu_q, b, a.q_tokens, a.faults, Fault::kCuQ);
  if (!a.q_len) return all;
  return {all.begin,
          all.begin + checked_prefix(a.q_len, b, all.size(), a.faults, Fault::kQLen).end};
}

// Likewise for both cu_k and k_len. The former then says where key 0 would lie, even if that is
// outside k, and the back end has checked them.
FA_INLINE Range read_keys(const Attention& a, int b) {
  if (!a.k_len) return checked_tokens(a.cu_k, b, a.k_tokens, a.faults, Fault::kCuK);
  if (a.cu_k) return {a.cu_k[b], a.cu_k[b] + a.k_len[b]};
  return checked_prefix(a.k_len, b, a.k_tokens, a.faults, Fault::kKLen);
}

// The position of query 0.
FA_INLINE int64_t diagonal_of(const Attention& a, int q_len, int k_len) {
  return a.has_diagonal ? a.diagonal : k_len - q_len;
}

// Reads and checks the lengths of sequence b. Bad ones raise a fault and count as 0.
FA_INLINE Sequence read_sequence(const Attention& a, int b) {
  const Range queries = read_queries(a, b);
  Range keys = read_keys(a, b);
  const int q_len = queries.size();
  if (q_len > a.most_queries || keys.size() > a.most_keys) {
    a.faults->raise(Fault::kTooLong, b);
    keys.end = keys.begin;
  }
  const int k_len = keys.size();
  const int64_t diagonal = diagonal_of(a, q_len, k_len);
  return {queries.begin,
          q_len,
          keys.begin,
          k_len,
          static_cast<int>(clamped<int64_t>(diagonal - a.window_left, -q_len, k_len)),
          static_cast<int>(clamped<int64_t>(diagonal + a.window_right + 1, -q_len, k_len)),
          a.chunk,
          static_cast<uint32_t>(clamped<int64_t>(diagonal + q_len, 0, UINT32_MAX))};
}

// Checks the pages of some keys of sequence b, and raises a fault for a bad one. Threads may divide
// the work by `first` and `step`.
FA_INLINE bool check_pages(const Attention& a, int b, Range keys, int first, int step) {
  const int end = keys.size() > 0 ? ceil_div(keys.end, a.pages.size) : 0;
  bool valid = true;
  for (int i = keys.begin / a.pages.size + first; i < end; i += step) {
    valid &= a.pages.exists(a.pages.table.at(b, i));
  }
  if (!valid) a.faults->raise(Fault::kPageTable, b);
  return valid;
}

// Likewise for the keys that its queries see. If it fails, use without_keys(sequence).
FA_INLINE bool check_pages(const Attention& a, int b, const Sequence& sequence, int first = 0,
                           int step = 1) {
  if (!a.pages || sequence.q_len == 0) return true;
  return check_pages(a, b, sequence.keys_of_any({0, sequence.q_len}), first, step);
}

FA_INLINE Sequence without_keys(const Sequence& s) {
  return {s.q_start, s.q_len, s.k_start, 0, 0, 0, 0, 0};
}

}  // namespace flashattn
