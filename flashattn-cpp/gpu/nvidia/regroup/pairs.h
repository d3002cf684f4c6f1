// Turns each query's list of blocks into each block's list of queries.
//
// A row is a query in one head. Rows are numbered by key head, token and head in the group, and a
// "pass" takes a range of them. A "pair" is a row with one entry of its list. A counting sort puts
// the pairs of one block and key head, a "bucket", into adjacent "slots", in no fixed order. A
// Batch is the slots of a bucket that one thread block takes; it is not the call's batch axis.
#pragma once

#include <type_traits>

#include "common/backward_tiling.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia::regroup {

// The slot of a pair whose query sees none of the block's keys, or does not exist.
inline constexpr int kNoSlot = -1;

// A cache line each, because atomics on one line serialise.
struct alignas(128) Bucket {
  int size;
  int first_slot;
  int first_batch;
};

struct alignas(128) Totals {
  int slots;
  int batches;
};

struct Batch {
  int sequence;
  int key_head;
  int block;
  Range slots;
};

struct Row {
  int b;
  int query;
  int head;
};

// One pass.
struct Pairs {
  Attention a;
  Pieces queries;             // number the tokens, of which each piece has `size`
  const Sequence* sequences;  // checked, if lengths live on the device; else null
  Divisor group;
  Divisor entries;    // in a list
  Divisor head_rows;  // of one key head
  int head_buckets;
  int batch_size;
  Range rows;

  Totals* totals;
  Bucket* buckets;
  int* bucket_of;  // for each pair
  int* slot_of;    // likewise
  int* row_in;     // for each slot
  Batch* batches;

  FA_INLINE int count() const { return rows.size() * entries; }
  FA_INLINE Range key_heads() const {
    return {rows.begin / head_rows, (rows.end - 1) / head_rows + 1};
  }
  FA_INLINE int bucket_count() const { return key_heads().size() * head_buckets; }
  FA_INLINE int most_batches() const {
    return count() / batch_size + lesser(bucket_count(), count());
  }

  FA_INLINE Sequence sequence(int b) const {
    return sequences != nullptr ? sequences[b] : read_sequence(a, b);
  }

  // A row exists if its query is below its sequence's q_len.
  FA_INLINE Row locate(int row) const {
    const int piece = row % head_rows / group / queries.size;
    const Row found = within(row, queries.sequence_of(piece, a.batch));
    return {found.b, piece < queries.first(a.batch) ? found.query : kMaxTokens, found.head};
  }

  // The row in one of a batch's slots. Sequences whose keys overlap, which is a fault, may share a
  // bucket, so the query is held to those that exist.
  FA_INLINE Row row_of(const Batch& batch, const Sequence& s, int slot) const {
    const Row found = within(row_in[slot], batch.sequence);
    return {found.b, clamped(found.query, 0, s.q_len - 1), found.head};
  }

  // Those of `keys` that lie in a block, which starts below kMaxTokens.
  FA_INLINE Range in_block(Range keys, int block) const {
    const int first = block * a.kept.keys;
    return {greater(keys.begin, first), lesser(keys.end, first + a.kept.keys)};
  }

  // What a batch may read: only the pages of keys that some query sees have been checked.
  FA_INLINE Range keys_of(const Batch& batch, const Sequence& s) const {
    return in_block(s.keys_of_any({0, s.q_len}), batch.block);
  }

 private:
  FA_INLINE Row within(int row, int b) const {
    const int rest = row % head_rows;
    return {b, rest / group - queries.first(b) * queries.size,
            row / head_rows * group + rest % group};
  }
};

// A bump allocator over a workspace.
struct Carver {
  uintptr_t base;
  uint64_t used;

  template <class T>
  void take(T*& pointer, int64_t count) {
    used = round_up<uint64_t>(used, 256);
    pointer = reinterpret_cast<T*>(base + used);
    used += count * sizeof(T);
  }
};

// How a call's rows are divided into passes, to bound the workspace.
class Passes {
 public:
  struct Needs {
    int piece_queries;  // what a sequence's queries are rounded up to
    int batch_size;
    bool whole_heads;  // whether a pass takes only whole key heads
    // The workspace that the caller takes besides: in all, and for each pair, row and key head.
    uint64_t bytes;
    uint64_t pair_bytes;
    uint64_t row_bytes;
    uint64_t head_bytes;
  };

  // Whether the call has short lists of single queries, and sizes and layouts that the kernels
  // take. Nothing else here may be used otherwise.
  static bool suit(const Attention& a, int piece_queries, bool whole_heads);

  Passes(const Attention& a, const Needs& needs);

  // The most that a pass has.
  int rows() const { return rows_; }
  int64_t pairs() const { return int64_t{rows_} * pairs_.entries; }
  int key_heads() const;

  int count() const { return ceil_div(all_rows(), rows_); }

  // Gives the lists their memory.
  void lay_out(Carver& carver);

  // Queues the kernels that check and invert the lists of one pass. `pieces_before` is as in
  // Pieces.
  Pairs invert(const Queue& queue, int pass, const Sequence* sequences, int* pieces_before) const;

 private:
  int all_rows() const { return pairs_.head_rows * pairs_.a.k_heads; }
  bool fits(const Needs& needs, uint64_t budget);

  Pairs pairs_{};
  int rows_ = 0;
};

// Queues a kernel that zeroes memory. Its address and size are multiples of 16.
void zero(const Queue& queue, void* data, int64_t bytes);

// The size for which the kernels of a call are built.
inline int padded_size(const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  return size <= 64 ? 64 : size <= 128 ? 128 : 256;
}

// Calls `use` with the Config of a call's type and padded size.
template <template <Type, int> class Config, int kSize = 64, class Use>
void with_config(const Attention& a, const Use& use) {
  if constexpr (kSize < 256) {
    if (padded_size(a) > kSize) return with_config<Config, 2 * kSize>(a, use);
  }
  return a.q.type == Type::kFp16 ? use(Config<Type::kFp16, kSize>{})
                                 : use(Config<Type::kBf16, kSize>{});
}

// The call as the kernels that check lengths are to see it.
inline Attention without_lists(Attention a) {
  a.kept = {};
  return a;
}

}  // namespace flashattn::gpu::nvidia::regroup
