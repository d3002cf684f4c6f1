// What the schedules of the attention kernels share.
#pragma once

#include "cpu/kernels.h"

namespace flashattn::cpu {

// Work is counted in multiply-adds. This much takes a few microseconds, which is worth drawing a
// ticket for; a few times as much is worth waking a thread.
inline constexpr double kTicketWork = 1 << 18;
inline constexpr double kThreadWork = 4 * kTicketWork;
// With fewer tasks than this for each thread, some would finish long before the others.
inline constexpr int kPiecesPerThread = 4;

// Whether a call's bundles are wide if they have many rows.
inline bool has_wide_bundles(const Attention& a) {
  return a.indices || (a.values_from_keys && !a.kept);
}

inline bool is_wide(const Attention& a, int64_t rows) {
  return has_wide_bundles(a) && rows > int64_t{2} * kQuadRows;
}

// Whether a sequence takes the decoding kernel. A single query takes it with more rows, since only
// that kernel can split its keys between threads.
inline bool decodes(const Attention& a, int q_len) {
  if (a.indices) return true;
  if (has_wide_bundles(a)) return int64_t{q_len} * a.group() <= kMaxBlockRows;
  return int64_t{q_len} * a.group() <= (q_len == 1 ? kMaxBundleRows : kMaxLanes);
}

// The rows of each key head.
inline int64_t rows_of(const Attention& a, const Sequence& sequence) {
  return int64_t{sequence.q_len} * a.group();
}

// An estimate of the work in some sequences.
struct Load {
  // Moving a row into and out of the lanes costs about as much as this many keys.
  static constexpr int kRowOverhead = 16;

  double key_heads = 0;
  double rows = 0;
  double work = 0;

  void add(const Attention& a, double sequences, double rows_of_each, double keys) {
    if (rows_of_each == 0) return;
    const double heads = sequences * a.k_heads;
    key_heads += heads;
    rows += heads * rows_of_each;
    work +=
        heads * (rows_of_each + kMaxLanes) * (keys + kRowOverhead) * (a.head_size + a.value_size);
  }

  int useful_threads(int most) const {
    return static_cast<int>(clamped<double>(work / kThreadWork, 1, most));
  }
};

// The most keys that a query of a call may see.
inline int most_keys_seen(const Attention& a) { return a.indices ? a.indices.size : a.k_tokens; }

// The most rows of a key head that share their keys.
inline int64_t most_rows(const Attention& a) {
  return int64_t{a.indices ? 1 : a.q_tokens} * a.group();
}

// Holds for any lengths.
inline Load upper_bound(const Attention& a) {
  const double rows = static_cast<double>(a.q_tokens) * a.group();
  Load load;
  load.add(a, a.batch, a.cu_q ? rows / a.batch : rows, most_keys_seen(a));
  return load;
}

// The most keys that one query sees.
inline int keys_per_query(const Sequence& sequence) {
  const int keys = lesser(sequence.k_len, sequence.band_end - sequence.band_begin);
  return sequence.chunk != 0 ? lesser(keys, static_cast<int>(sequence.chunk)) : keys;
}

inline int tile_keys_of(const Attention& a) { return a.kept ? kKeptTileKeys : kTileKeys; }

// The end of a plan's text.
inline const char* walk_text(const Attention& a) {
  if (a.indices) return " of lists";
  return a.kept ? " of kept blocks" : "";
}

// Whether each query keeps its own blocks of keys. Larger Blocks then fill their panels better.
inline bool keeps_by_query(const Attention& a) { return a.kept && a.kept.queries == 1; }

// Raises a fault if a list of one of sequence b's queries is out of order. The kernels are safe
// with any list.
inline void check_lists(const Attention& a, int b) {
  if (!a.kept || !a.kept.are_lists()) return;
  const int queries = lesser(read_sequence(a, b).q_len, a.most_queries);
  bool in_order = true;
  for (int head = 0; head < a.q_heads; head += a.kept.heads) {
    for (int query = 0; query < queries; query += a.kept.queries) {
      const KeptRow list = a.kept.row(b, head, query);
      for (int i = 0; i < list.size; ++i) in_order &= list.is_in_order(i);
    }
  }
  if (!in_order) a.faults->raise(Fault::kBlockLists, b);
}

// Adds a part to a layout, and returns its offset. The rounding avoids false sharing.
inline int reserve(ScratchLayout& layout, int64_t floats) {
  const int start = layout.floats;
  layout.floats += round_up(static_cast<int>(floats), 64);
  return start;
}

// The rows that a tile takes as pairs of bf16 keys. They are transposed in whole squares.
inline int64_t pairs_of(int64_t keys) {
  return round_up<int64_t>(ceil_div<int64_t>(keys, 2), kMaxLanes);
}

// The parts that forward and backward have in common.
inline ScratchLayout lay_out_tile(const Attention& a) {
  const int64_t tile_keys = lesser(kTileKeys, most_keys_seen(a));
  ScratchLayout layout{};
  layout.head_size = round_up(a.head_size, kMaxLanes);
  layout.value_size = round_up(a.value_size, kMaxLanes);
  layout.key_pitch = pitch_of(a.head_size);
  layout.value_pitch = pitch_of(a.value_size);
  layout.keys = reserve(layout, tile_keys * layout.key_pitch);
  layout.values = reserve(layout, greater(tile_keys, pairs_of(tile_keys)) * layout.value_pitch);
  layout.terms = reserve(layout, a.has_tables() ? kTileKeys * kMaxPanelRows : 0);
  layout.staging = reserve(layout, kMaxLanes * greater(layout.head_size, layout.value_size));
  return layout;
}

inline void clear(const Kernels& simd, Slice slice) {
  for (int i = 0; i < slice.count; i += kMaxHeadSize) {
    Slice part = from_element(slice, i);
    part.count = lesser(part.count, kMaxHeadSize);
    simd.write(part, kZeros);
  }
}

// Zeroes a tensor that has an element for each score, and is not empty.
void clear_scores(const Kernels& simd, const Rows& t, ScoreShape shape, int seats);

// Checks what a sequence's keys depend on, besides its lengths.
inline bool check_keys(const Attention& a, int b, const Sequence& sequence) {
  return check_pages(a, b, sequence) && check_parents(a, b, sequence);
}

// A call whose pages and parents have been checked.
struct Call {
  const Attention& a;
  const Kernels& simd;
  float* workspace;
  int seats;  // the most threads that the workspace has scratch memory for
  bool has_bad_keys;
  const Tables* tables = nullptr;  // if the call has_tables

  Sequence sequence(int b) const {
    const Sequence read = read_sequence(a, b);
    return has_bad_keys && !check_keys(a, b, read) ? without_keys(read) : read;
  }
};

// For each kernel: a thread's scratch memory in floats, and the run of its sequences, `load`.

ForwardLayout lay_out_forward(const Attention& a);
int rows_per_block(const Load& load, int seats, int most_block_rows, int panel_rows);
int64_t forward_scratch(const Attention& a);
void run_forward(const Call& call, const Load& load);

// Runs all sequences, once their lse is written, in forward's scratch memory.
void run_probs(const Call& call, const Load& load);

int64_t decode_scratch(const Attention& a);
void run_decode(const Call& call, const Load& load);

// A sequence that decodes, and the first of the keys that are left to the decoding kernel.
struct Remainder {
  int batch;
  Sequence sequence;
  int first_key;
};

void run_decode(const Call& call, const Remainder* remainders, int count);

}  // namespace flashattn::cpu
