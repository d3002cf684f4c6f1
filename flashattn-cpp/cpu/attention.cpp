// Cuts an attention call into blocks, and shares them and the workspace between threads.
#include <cstdio>

#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// What a block's queries and outputs may take of the L2 cache, which they share with a key tile.
constexpr int kBlockBytes = 256 * 1024;
// Work is counted in multiply-adds. This much takes a few microseconds: it repays drawing a ticket,
// and a few times as much repays waking a thread.
constexpr double kTicketWork = 1 << 18;
constexpr double kThreadWork = 4 * kTicketWork;
// Moving a row into and out of the lanes costs about as much as this many keys.
constexpr int kRowOverhead = 16;
// With fewer blocks than this for each thread, some threads would end long before the others.
constexpr int kBlocksPerThread = 4;

// An odd number of cache lines, so that a column of a tile falls into every set of the cache.
int pitch_of(int channels) { return (ceil_div(channels, kMaxLanes) | 1) * kMaxLanes; }

ScratchLayout lay_out(const Attention& a) {
  const int head_size = round_up(a.head_size, kMaxLanes);
  const int value_size = round_up(a.value_size, kMaxLanes);
  const int tile_keys = round_up(lesser(kTileKeys, a.k_tokens), kSoftmaxStep);
  const int cached_rows = kBlockBytes / static_cast<int>(sizeof(float)) / (head_size + value_size);
  const int64_t rows = lesser<int64_t>(int64_t{a.q_tokens} * a.group(), cached_rows);

  ScratchLayout layout{};
  const auto reserve = [&layout](int floats) {
    layout.floats += floats;
    return layout.floats - floats;
  };
  layout.head_size = head_size;
  layout.value_size = value_size;
  layout.block_rows = lesser(round_up(static_cast<int>(rows), kMaxPanelRows), kMaxBlockRows);
  layout.key_pitch = pitch_of(head_size);
  layout.value_pitch = pitch_of(value_size);
  layout.queries = reserve(layout.block_rows * head_size);
  layout.outputs = reserve(layout.block_rows * value_size);
  layout.keys = reserve(tile_keys * layout.key_pitch);
  layout.values = reserve(tile_keys * layout.value_pitch);
  layout.scores = reserve(tile_keys * kMaxPanelRows);
  layout.staging = reserve(kMaxLanes * greater(head_size, value_size));
  layout.floats = round_up(layout.floats, 64);
  return layout;
}

uint64_t scratch_bytes(const ScratchLayout& layout) {
  return static_cast<uint64_t>(layout.floats) * sizeof(float);
}

int64_t rows_of(const Attention& a, const Sequence& sequence) {
  return int64_t{sequence.q_len} * a.group();
}

// The size of a call, as an estimate.
struct Load {
  double rows = 0;
  double work = 0;

  void add(const Attention& a, double sequences, double rows_of_each, double keys) {
    if (rows_of_each == 0) return;
    const double key_heads = sequences * a.k_heads;
    rows += key_heads * rows_of_each;
    work += key_heads * (rows_of_each + kMaxLanes) * (keys + kRowOverhead) *
            (a.head_size + a.value_size);
  }

  int useful_threads() const {
    return static_cast<int>(clamped<double>(lesser(work / kThreadWork, rows), 1, threads()));
  }
};

// No less than `measure` finds, whatever the lengths are.
Load upper_bound(const Attention& a) {
  const double rows = static_cast<double>(a.q_tokens) * a.group();
  Load load;
  load.add(a, a.batch, a.cu_q ? rows / a.batch : rows, a.k_tokens);
  return load;
}

Load measure(const Attention& a) {
  const int alike = a.has_lengths() ? 1 : a.batch;
  Load load;
  for (int b = 0; b < a.batch; b += alike) {
    const Sequence sequence = read_sequence(a, b);
    const int keys = lesser(sequence.k_len, sequence.band_end - sequence.band_begin);
    load.add(a, alike, static_cast<double>(rows_of(a, sequence)), keys);
  }
  return load;
}

// How a call is shared out.
struct Schedule {
  int64_t block_rows;
  int64_t blocks_per_draw;
  // Below this number, so many blocks are left that a thread may claim one ahead of time.
  int64_t early_blocks;
};

Schedule schedule_of(const Attention& a, const Load& load, int seats, int most_rows,
                     int panel_rows) {
  const int least_blocks = seats == 1 ? 1 : seats * kBlocksPerThread;
  const int block_rows = round_up(
      static_cast<int>(clamped<double>(load.rows / least_blocks, 1, most_rows)), panel_rows);
  const double blocks = greater(load.rows / block_rows, static_cast<double>(a.batch) * a.k_heads);
  return {block_rows, static_cast<int64_t>(clamped(kTicketWork * blocks / load.work, 1.0, 256.0)),
          static_cast<int64_t>(load.rows / block_rows) - least_blocks};
}

// Claims blocks for one thread. They are numbered by sequence, then by key head, then from the last
// rows to the first: under a causal mask, the call ends on the shortest.
class BlockClaimer {
 public:
  BlockClaimer(const Attention& a, const Schedule& schedule, Tickets& tickets)
      : a_(a), schedule_(schedule), tickets_(tickets) {}

  bool is_early() const { return number_ < schedule_.early_blocks; }

  // Returns false when no block is left.
  bool claim(Block& block) {
    if (++number_ >= drawn_end_) {
      number_ = tickets_.draw(schedule_.blocks_per_draw);
      drawn_end_ = number_ + schedule_.blocks_per_draw;
    }
    while (blocks_per_head_ == 0 || number_ >= sequence_end_) {
      if (batch_ + 1 == a_.batch) return false;
      sequence_ = read_sequence(a_, ++batch_);
      if (!check_pages(a_, batch_, sequence_)) sequence_ = without_keys(sequence_);
      blocks_per_head_ = ceil_div(rows_of(a_, sequence_), schedule_.block_rows);
      sequence_end_ += blocks_per_head_ * a_.k_heads;
    }
    const int64_t from_end = sequence_end_ - 1 - number_;
    const int64_t first_row = from_end % blocks_per_head_ * schedule_.block_rows;
    block = {sequence_, batch_, a_.k_heads - 1 - static_cast<int>(from_end / blocks_per_head_),
             first_row,
             static_cast<int>(lesser(schedule_.block_rows, rows_of(a_, sequence_) - first_row))};
    return true;
  }

 private:
  const Attention& a_;
  const Schedule& schedule_;
  Tickets& tickets_;
  int64_t number_ = -1;  // of the latest block
  int64_t drawn_end_ = 0;
  int batch_ = -1;
  Sequence sequence_{};
  int64_t blocks_per_head_ = 0;
  int64_t sequence_end_ = 0;  // the number of the next sequence's first block
};

}  // namespace

void plan_attention(const Queue& /*queue*/, const Attention& a, flashattn_plan& plan) {
  plan.workspace_bytes =
      scratch_bytes(lay_out(a)) * static_cast<uint64_t>(upper_bound(a).useful_threads());
  (void)std::snprintf(plan.kernel, sizeof plan.kernel, "cpu %s %s, panels of %d rows x %d keys",
                      instruction_set(), name_of(a.q.type), kernels().panel_rows, kTileKeys);
}

void attention(const Queue& /*queue*/, const Attention& a, Workspace workspace) {
  const Kernels& simd = kernels();
  const ScratchLayout layout = lay_out(a);
  require_workspace(workspace, scratch_bytes(layout));

  const Load load = measure(a);
  if (load.rows == 0) return;
  const auto seats = static_cast<int>(lesser(static_cast<uint64_t>(load.useful_threads()),
                                             workspace.bytes / scratch_bytes(layout)));
  const Schedule schedule = schedule_of(a, load, seats, layout.block_rows, simd.panel_rows);

  Tickets tickets;
  run_together(seats, [&](int seat) {
    float* const scratch = static_cast<float*>(workspace.data) + int64_t{seat} * layout.floats;
    BlockClaimer claimer(a, schedule, tickets);
    Block next{};
    for (bool more = claimer.claim(next); more;) {
      const Block block = next;
      const bool known = claimer.is_early() && claimer.claim(next);
      simd.forward(a, block, known ? &next : nullptr, layout, scratch);
      more = known || claimer.claim(next);
    }
  });
}

}  // namespace flashattn::cpu
