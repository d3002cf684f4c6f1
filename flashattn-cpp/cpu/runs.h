// The keys that a query sees, as a few runs. A mask or a bias is read once to find its runs, which
// all heads then share. The kernels read it again only where the runs do not say all.
#pragma once

#include "common/tree_mask.h"

namespace flashattn::cpu {

// Ranges of keys that are not empty, in ascending order, with gaps between them.
struct KeyRuns {
  int count;
  // Whether all their keys are seen, with nothing added to the scores. If not, the tables say.
  bool are_exact;
  Range runs[kMaxRanges];

  static FA_INLINE KeyRuns of(Range keys) { return {keys.size() > 0 ? 1 : 0, true, {keys}}; }

  FA_INLINE Range hull() const {
    return count > 0 ? Range{runs[0].begin, runs[count - 1].end} : Range{0, 0};
  }

  // `keys` begin no earlier than the last run. If there is no room, that grows over the gap.
  FA_INLINE void add(Range keys) {
    if (keys.size() == 0) return;
    const bool is_apart = count == 0 || runs[count - 1].end < keys.begin;
    if (is_apart && count < kMaxRanges) {
      runs[count++] = keys;
      return;
    }
    are_exact &= !is_apart;
    runs[count - 1].end = greater(runs[count - 1].end, keys.end);
  }
};

// A row of a mask or a bias.
struct TableRow {
  // Without the keys whose bias is "low", such as the lowest float. Beside any other key they have
  // a weight of exactly 0. The first and the last key of these runs are neither low nor hidden.
  KeyRuns high;
  Range low;  // spans those
};

// The runs of a call's rows. They lie in the workspace.
class Tables {
 public:
  static uint64_t bytes_for(const Attention& a);

  // Reads the mask and the bias, on the threads, unless the call has them prepared.
  Tables(const Attention& a, void* memory);

  // Narrows `band`, the keys that a query sees by its position. Raises a fault for bad ranges.
  KeyRuns runs_of(int b, const Sequence& sequence, int head, int query, Range band) const;

  // Spans the runs of some queries, in all heads.
  Range span_of(int b, const Sequence& sequence, Range queries) const;

 private:
  // Which queries share a row of a table.
  struct Index {
    Index(const Attention& a, const Rows& table);

    int64_t size() const { return heads * rows; }
    int64_t of(int b, const Sequence& sequence, int head, int query) const;

    bool by_batch;
    bool by_query;
    int64_t heads;
    int64_t rows;           // of each head
    int64_t sequence_rows;  // from one sequence to the next, beyond q_start
  };

  void read(const Rows& table, const Index& index, TableRow* rows) const;

  const Attention& a_;
  Index mask_index_;
  Index bias_index_;
  TableRow* mask_;
  TableRow* bias_;
};

}  // namespace flashattn::cpu
