// Trees of drafts. A sequence's last q_len keys are its queries' own tokens, the "drafts". With
// first = k_len - q_len, draft i stands at first + depth(i), as a query and as a key. So query i
// sees key j if j is before `first`, or is the key of i or of an ancestor of i; and if
// keys_of(depth(i)) contains the position of j.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// One sequence's `parents`. Its functions are safe with any entries: a bad one counts as -1.
struct Tree {
  Ints parents;
  // So many first drafts are known to form a chain, as the tokens of a prompt do. Walks end there.
  int trunk;

  FA_INLINE static bool is_good(int draft, int parent) { return -1 <= parent && parent < draft; }

  FA_INLINE int parent_of(int draft) const {
    const int parent = parents[draft];
    return is_good(draft, parent) ? parent : -1;
  }

  // The number of a draft's ancestors.
  FA_INLINE int depth_of(int draft) const {
    int steps = 0;
    for (; draft >= trunk; draft = parent_of(draft)) ++steps;
    return steps + draft;
  }

  // How many of the first `drafts` form a chain. Threads may divide the work by `first` and `step`,
  // and take the least result.
  FA_INLINE int measure_trunk(int drafts, int first = 0, int step = 1) const {
    int draft = first;
    while (draft < drafts && parents[draft] == draft - 1) draft += step;
    return lesser(draft, drafts);
  }

  // Whether the first `drafts` entries are good. Threads may divide the work by `first` and `step`.
  FA_INLINE bool is_valid(int drafts, int first, int step) const {
    bool valid = true;
    for (int draft = first; draft < drafts; draft += step) valid &= is_good(draft, parents[draft]);
    return valid;
  }
};

// `parents` is set, and sequence b's tokens begin at `q_start`.
FA_INLINE Tree tree_of(Matrix<const int32_t> parents, int b, int q_start, int trunk = 0) {
  return {{&parents.at(b, q_start), parents.column_stride}, trunk};
}

FA_INLINE int depth_of(Matrix<const int32_t> parents, int b, int q_start, int query) {
  return tree_of(parents, b, q_start).depth_of(query);
}

// Checks the parents of sequence b, and that its keys include its drafts. If not, it raises a
// fault; then use without_keys(s). A sequence without any keys, such as a batch's padding, is good.
// Threads may divide the work by `first` and `step`.
FA_INLINE bool check_parents(const Attention& a, int b, const Sequence& s, int first = 0,
                             int step = 1) {
  if (!a.parents || s.q_len == 0 || s.k_len == 0) return true;
  const bool valid =
      s.q_len <= s.k_len && tree_of(a.parents, b, s.q_start).is_valid(s.q_len, first, step);
  if (!valid) a.faults->raise(Fault::kParents, b);
  return valid;
}

}  // namespace flashattn
