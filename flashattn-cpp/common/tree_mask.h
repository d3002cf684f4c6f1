// Sequence's rule for which keys a query sees, extended to trees of drafts.
#pragma once

#include "common/tree.h"

namespace flashattn {

// Queries and keys are counted as they are stored. Query i sees key j if keys_of(i) contains it and
// it has its bit in lineage(i). Without a tree, or for one that is a chain, this is Sequence's
// rule.
class TreeMask {
 public:
  TreeMask() = default;

  // `s` has passed check_parents. measure_trunk(tree, drafts) may divide that work among threads.
  template <class Measure>
  FA_INLINE TreeMask(const Attention& a, int b, const Sequence& s, const Measure& measure_trunk) {
    if (!a.parents || s.q_len == 0 || s.k_len == 0) return;
    tree_ = tree_of(a.parents, b, s.q_start);
    tree_.trunk = measure_trunk(tree_, s.q_len);
    if (tree_.trunk < s.q_len) first_draft_ = s.k_len - s.q_len;
  }

  FA_INLINE TreeMask(const Attention& a, int b, const Sequence& s)
      : TreeMask(a, b, s, [](const Tree& tree, int drafts) { return tree.measure_trunk(drafts); }) {
  }

  // Whether some of the keys before `end` are drafts, and so need lineage and position_of.
  FA_INLINE bool has_drafts_before(int end) const { return end > first_draft_; }

  // A query's position, less that of query 0.
  FA_INLINE int depth_of(int query) const { return branches() ? tree_.depth_of(query) : query; }

  // Of a key that exists.
  FA_INLINE int position_of(int key) const {
    return key < first_draft_ ? key : first_draft_ + tree_.depth_of(key - first_draft_);
  }

  // From the first key that a query sees to the last. Ancestors are stored in the order of their
  // positions, so a window or a chunk cuts them at one key.
  FA_INLINE Range keys_of(const Sequence& s, int query) const {
    if (!branches() || query < tree_.trunk) return s.keys_of(query);
    const Range positions = s.keys_of(tree_.depth_of(query));
    const int end = first_draft_ + query + 1;
    if (positions.begin <= first_draft_) return {positions.begin, end};
    int oldest = query;
    for (int i = 1; i < positions.size(); ++i) oldest = tree_.parent_of(oldest);
    return {first_draft_ + oldest, end};
  }

  // As Sequence's, but the first may have keys too many, and the second too few.

  FA_INLINE Range keys_of_any(const Sequence& s, Range queries) const {
    return s.keys_of_any({branches() ? 0 : queries.begin, queries.end});
  }

  FA_INLINE Range keys_of_all(const Sequence& s, Range queries) const {
    const Range keys = s.keys_of_all(queries);
    return {keys.begin, lesser(keys.end, first_draft_)};
  }

  // A bit for each of 64 keys, which is clear for a draft that is neither the query's own nor an
  // ancestor's.
  FA_INLINE uint64_t lineage(int query, int first_key) const {
    if (!has_drafts_before(first_key + 64)) return ~uint64_t{0};
    const int lowest = first_key - first_draft_;
    uint64_t bits = 0;
    int draft = query;
    for (; draft >= greater(tree_.trunk, lowest); draft = tree_.parent_of(draft)) {
      if (draft - lowest < 64) bits |= uint64_t{1} << (draft - lowest);
    }
    // The walk has left these keys, or has reached one that descends from all before it.
    const int unbroken = clamped(draft + 1 - lowest, 0, 64);
    return unbroken == 64 ? ~uint64_t{0} : bits | ((uint64_t{1} << unbroken) - 1);
  }

 private:
  static constexpr int kNoDrafts = INT32_MAX;

  FA_INLINE bool branches() const { return first_draft_ != kNoDrafts; }

  Tree tree_{};
  int first_draft_ = kNoDrafts;  // as a key
};

}  // namespace flashattn
