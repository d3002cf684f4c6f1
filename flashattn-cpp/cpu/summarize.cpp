// Summarises blocks of keys, in parallel.
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// Reading a channel of a key costs about as much as this many multiply-adds.
constexpr double kChannelWork = 8;

// The blocks of a sequence that have become whole; none, and a fault, if its data is bad.
Range new_blocks(const Summarize& s, int b, const Sequence& sequence) {
  const Attention& a = s.a;
  const int old_keys = s.old_k_len ? s.old_k_len[b] : 0;
  if (old_keys < 0 || old_keys > sequence.k_len) {
    // A bad k_len has counted as 0, and has a fault of its own.
    if (old_keys < 0 || a.k_len[b] == sequence.k_len) a.faults->raise(Fault::kOldKLen, b);
    return {0, 0};
  }
  const Divisor& keys = s.summaries.block_keys;
  const Range blocks{old_keys / keys, sequence.k_len / keys};
  if (!a.pages || blocks.size() == 0) return blocks;
  const int end = ceil_div(blocks.end * keys, a.pages.size);
  for (int i = blocks.begin * keys / a.pages.size; i < end; ++i) {
    if (a.pages.exists(a.pages.table.at(b, i))) continue;
    a.faults->raise(Fault::kPageTable, b);
    return {0, 0};
  }
  return blocks;
}

}  // namespace

void summarize(const Queue& /*queue*/, const Summarize& s) {
  const Attention& a = s.a;
  const Kernels& simd = kernels();
  double blocks = 0;
  for (int b = 0; b < a.batch; ++b) blocks += new_blocks(s, b, read_sequence(a, b)).size();
  if (blocks == 0) return;
  Load load;
  load.work = blocks * s.summaries.block_keys * a.k_heads * a.head_size * kChannelWork;

  // A ticket is a block with all its heads, which lie side by side.
  Tickets tickets;
  run_together(static_cast<int>(lesser<double>(load.useful_threads(threads()), blocks)),
               [&](int /*seat*/) {
                 int64_t ticket = tickets.draw(1);
                 int64_t first = 0;  // the sequence's first ticket
                 for (int b = 0; b < a.batch; ++b) {
                   const Sequence sequence = read_sequence(a, b);
                   const Range fresh = new_blocks(s, b, sequence);
                   for (; ticket < first + fresh.size(); ticket = tickets.draw(1)) {
                     const int block = fresh.begin + static_cast<int>(ticket - first);
                     for (int head = 0; head < a.k_heads; ++head) {
                       simd.summarize(s, b, sequence, block, head);
                     }
                   }
                   first += fresh.size();
                 }
               });
}

}  // namespace flashattn::cpu
