// Finds the keys that `indices` names.
#pragma once

#include "common/sequence.h"

namespace flashattn {

struct ListedKey {
  enum State : int { kFound, kSkipped, kBad };

  State state;
  Slot slot;  // only if it is found
};

// Looks up an entry of a query of sequence b, and raises a fault if it is bad. That query then sees
// nothing. The page table is not read, so any slot of a paged cache is good.
FA_INLINE ListedKey find_listed(const Attention& a, int b, int k_start, int k_len, int entry) {
  if (entry < 0) return {ListedKey::kSkipped, {}};
  const Slot slot = a.pages ? Slot{entry / a.pages.size, entry % a.pages.size}
                            : Slot{b, k_start + lesser(entry, k_len)};
  if (a.pages ? slot.page < a.pages.count : entry < k_len) return {ListedKey::kFound, slot};
  a.faults->raise(Fault::kIndices, b);
  return {ListedKey::kBad, {}};
}

// How many entries of each list are looked at: none if the sequence has no keys.
FA_INLINE int listed_count(const Attention& a, const Sequence& s) {
  return s.k_len > 0 ? a.indices.size : 0;
}

// A sequence as if its keys were the entries of a list, all of which each query sees.
FA_INLINE Sequence as_listed(const Attention& a, const Sequence& s) {
  return {s.q_start, s.q_len, 0, listed_count(a, s), -s.q_len, listed_count(a, s), 0, 0};
}

}  // namespace flashattn
