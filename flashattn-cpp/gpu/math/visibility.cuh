// Which keys the tables leave to a query. A key that they hide from all queries may hold NaN, so it
// must not reach a product that sums over keys, even with a weight of 0.
#pragma once

#include "common/sequence.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Both are for a call with tables: whether its only one is a mask or a bias, or else ranges.
FA_INLINE bool has_one_table(const Attention& a) {
  return !a.ranges && (a.mask.data == nullptr || a.bias.data == nullptr);
}

FA_INLINE bool has_only_ranges(const Attention& a) {
  return a.mask.data == nullptr && a.bias.data == nullptr;
}

// The query and the key exist, and count from their sequence's first.
FA_DEVICE int64_t table_offset(const Rows& table, int b, int head, int query, int key) {
  return table.offset(b, query, head) + key * table.channel_stride;
}

FA_DEVICE bool bias_shows(const Attention& a, int b, int head, int query, int key) {
  const int64_t at = table_offset(a.bias, b, head, query, key);
  return a.bias.data == nullptr || load_float(a.bias.data, a.bias.type, at) != -kInfinity;
}

FA_DEVICE bool tables_show(const Attention& a, int b, int head, int query, int key) {
  if (a.ranges && !a.ranges.row(b, head, query).contains(key)) return false;
  const auto* mask = static_cast<const uint8_t*>(a.mask.data);
  if (mask != nullptr && mask[table_offset(a.mask, b, head, query, key)] == 0) return false;
  return bias_shows(a, b, head, query, key);
}

// Likewise for any of every `step`-th query.
FA_DEVICE bool tables_show_any(const Attention& a, int b, int head, Range queries, int key,
                               int step = 1) {
  const bool are_alike = !a.tables_differ_by_query();
#pragma unroll 1
  for (int query = queries.begin; query < queries.end; query += step) {
    if (tables_show(a, b, head, query, key)) return true;
    if (are_alike) break;
  }
  return false;
}

// A bit for each of the 32 numbers from `first` on that lies in the range. `first` is not negative.
FA_DEVICE uint32_t word_of(Range range, int first) {
  const auto below = [&](int bound) {
    return static_cast<uint32_t>((uint64_t{1} << (clamped(bound, first, first + 32) - first)) - 1);
  };
  return below(range.end) & ~below(range.begin);
}

// Likewise for the union of a query's ranges. If one is bad, there is no key.
class RangeWord {
 public:
  FA_DEVICE void add(Range range, int first) {
    bits_ |= word_of(range, first);
    signs_ |= range.begin | range.end;
  }

  FA_DEVICE uint32_t bits() const { return signs_ < 0 ? 0 : bits_; }

 private:
  uint32_t bits_ = 0;
  int signs_ = 0;
};

FA_DEVICE uint32_t word_of(const RangeRow& row, int first) {
  RangeWord word;
#pragma unroll 1
  for (int i = 0; i < row.count; ++i) word.add(row.at(i), first);
  return word.bits();
}

// Narrows `keys` to those that the ranges of the first kLanes queries span, and checks these
// ranges. The whole warp calls.
FA_DEVICE Range within_ranges(const Attention& a, const Sequence& sequence, int b, int head,
                              Range queries, Range keys) {
  if (!a.ranges || sequence.k_len == 0) return keys;
  uint32_t begin = keys.end;
  uint32_t end = 0;
  if (const int query = queries.begin + lane_index(); query < queries.end) {
    const RangeRow row = a.ranges.row(b, head, query);
    if (row.is_bad()) a.faults->raise(Fault::kRanges, b);
    for (int i = 0; i < row.count && !row.is_bad(); ++i) {
      if (row.at(i).size() == 0) continue;
      begin = lesser<uint32_t>(begin, row.at(i).begin);
      end = greater<uint32_t>(end, row.at(i).end);
    }
  }
  return overlap(keys,
                 {static_cast<int>(min_of_lanes(begin)), static_cast<int>(max_of_lanes(end))});
}

}  // namespace flashattn::gpu
