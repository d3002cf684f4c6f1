// Which keys the tables leave to a query. A key that they hide from all queries may hold NaN, so it
// must not reach a product that sums over keys, even with a weight of 0.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu {

// The query and the key exist, and count from their sequence's first.
FA_DEVICE bool tables_show(const Attention& a, int b, int head, int query, int key) {
  const auto index = [&](const Rows& t) {
    return t.offset(b, query, head) + key * t.channel_stride;
  };
  if (a.ranges && !a.ranges.row(b, head, query).contains(key)) return false;
  if (a.mask.data != nullptr && static_cast<const uint8_t*>(a.mask.data)[index(a.mask)] == 0) {
    return false;
  }
  return a.bias.data == nullptr ||
         load_float(a.bias.data, a.bias.type, index(a.bias)) != -kInfinity;
}

// Likewise for any of every `step`-th query.
FA_DEVICE bool tables_show_any(const Attention& a, int b, int head, Range queries, int key,
                               int step = 1) {
  const bool are_alike =
      (a.ranges.begins.token_stride | a.mask.token_stride | a.bias.token_stride) == 0;
#pragma unroll 1
  for (int query = queries.begin; query < queries.end; query += step) {
    if (tables_show(a, b, head, query, key)) return true;
    if (are_alike) break;
  }
  return false;
}

}  // namespace flashattn::gpu
