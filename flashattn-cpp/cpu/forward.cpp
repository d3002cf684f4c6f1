// Cuts the sequences that have many query rows into blocks, and shares them between threads.
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// What a block's queries and outputs may take of the L2 cache, which they share with a key tile.
constexpr int kBlockBytes = 256 * 1024;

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

// How a call is shared out.
struct Schedule {
  int64_t block_rows;
  int64_t blocks_per_draw;
  // Below this number, so many blocks are left that a thread may claim one ahead of time.
  int64_t early_blocks;
};

Schedule schedule_of(const Load& load, int seats, int most_rows, int panel_rows) {
  const int least_blocks = seats == 1 ? 1 : seats * kPiecesPerThread;
  const int block_rows = round_up(
      static_cast<int>(clamped<double>(load.rows / least_blocks, 1, most_rows)), panel_rows);
  const double blocks = greater(load.rows / block_rows, load.key_heads);
  return {block_rows, static_cast<int64_t>(clamped(kTicketWork * blocks / load.work, 1.0, 256.0)),
          static_cast<int64_t>(load.rows / block_rows) - least_blocks};
}

// Claims blocks for one thread. They are numbered by sequence, then by key head, then from the last
// rows to the first: under a causal mask, the call ends on the shortest.
class BlockClaimer {
 public:
  BlockClaimer(const Call& call, const Schedule& schedule, Tickets& tickets)
      : call_(call), a_(call.a), schedule_(schedule), tickets_(tickets) {}

  bool is_early() const { return number_ < schedule_.early_blocks; }

  // Returns false when no block is left.
  bool claim(Block& block) {
    if (++number_ >= drawn_end_) {
      number_ = tickets_.draw(schedule_.blocks_per_draw);
      drawn_end_ = number_ + schedule_.blocks_per_draw;
    }
    while (blocks_per_head_ == 0 || number_ >= sequence_end_) {
      if (batch_ + 1 == a_.batch) return false;
      sequence_ = call_.sequence(++batch_);
      blocks_per_head_ =
          decodes(a_, sequence_.q_len) ? 0 : ceil_div(rows_of(a_, sequence_), schedule_.block_rows);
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
  const Call& call_;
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

int64_t forward_share(const Attention& a) { return lay_out(a).floats; }

void run_forward(const Call& call, const Load& load) {
  const Attention& a = call.a;
  const Kernels& simd = call.simd;
  const ScratchLayout layout = lay_out(a);
  const auto seats = static_cast<int>(lesser<double>(load.useful_threads(call.seats), load.rows));
  const Schedule schedule = schedule_of(load, seats, layout.block_rows, simd.panel_rows);

  Tickets tickets;
  run_together(seats, [&](int seat) {
    float* const scratch = call.workspace + int64_t{seat} * layout.floats;
    BlockClaimer claimer(call, schedule, tickets);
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
