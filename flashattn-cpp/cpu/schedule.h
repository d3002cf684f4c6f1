// What the schedules of the two attention kernels share.
#pragma once

#include "cpu/kernels.h"

namespace flashattn::cpu {

// Work is counted in multiply-adds. This much takes a few microseconds: it repays drawing a ticket,
// and a few times as much repays waking a thread.
inline constexpr double kTicketWork = 1 << 18;
inline constexpr double kThreadWork = 4 * kTicketWork;
// With fewer pieces of work than this for each thread, some would end long before the others.
inline constexpr int kPiecesPerThread = 4;

// Whether a sequence takes the decoding kernel. A single query takes it with more rows, since only
// that kernel can split its keys between threads.
inline bool decodes(const Attention& a, int q_len) {
  return int64_t{q_len} * a.group() <= (q_len == 1 ? kMaxBundleRows : kMaxLanes);
}

// The rows of each key head.
inline int64_t rows_of(const Attention& a, const Sequence& sequence) {
  return int64_t{sequence.q_len} * a.group();
}

// The size of some sequences, as an estimate.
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

// A call whose pages have been checked.
struct Call {
  const Attention& a;
  const Kernels& simd;
  float* workspace;
  int seats;  // the most threads that it may use; the workspace has a share for each
  bool has_bad_pages;

  Sequence sequence(int b) const {
    const Sequence read = read_sequence(a, b);
    return has_bad_pages && !check_pages(a, b, read) ? without_keys(read) : read;
  }
};

// Each kernel has a thread's share of the workspace, in floats, and runs the sequences that take
// it, which make up `load`.

int64_t forward_share(const Attention& a);
void run_forward(const Call& call, const Load& load);

int64_t decode_share(const Attention& a);
void run_decode(const Call& call, const Load& load);

}  // namespace flashattn::cpu
