// Cuts the sequences that have many query rows into blocks, and runs them on the threads.
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// The L2 budget of a block's queries and outputs. A key tile has to fit beside them.
constexpr int kBlockBytes = 256 * 1024;

int least_blocks_for(int seats) { return seats == 1 ? 1 : seats * kPiecesPerThread; }

struct Schedule {
  int64_t block_rows;
  int64_t blocks_per_draw;
  // Below this block number, enough work is left for a thread to claim its next block early.
  int64_t early_blocks;
  bool all_sequences;  // also those that take the decoding kernel
};

Schedule schedule_of(const Load& load, int seats, int most_block_rows, int panel_rows,
                     bool all_sequences) {
  const int block_rows = rows_per_block(load, seats, most_block_rows, panel_rows);
  const double blocks = greater(load.rows / block_rows, load.key_heads);
  return {block_rows, static_cast<int64_t>(clamped(kTicketWork * blocks / load.work, 1.0, 256.0)),
          static_cast<int64_t>(load.rows / block_rows) - least_blocks_for(seats), all_sequences};
}

// One thread's tile scheduler. Blocks are ordered by sequence, by key head, then last rows first,
// so that a causal call ends on the shortest.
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
      const bool is_taken = schedule_.all_sequences || !decodes(a_, sequence_.q_len);
      blocks_per_head_ = is_taken ? ceil_div(rows_of(a_, sequence_), schedule_.block_rows) : 0;
      sequence_end_ += blocks_per_head_ * a_.k_heads;
    }
    const int64_t from_end = sequence_end_ - 1 - number_;
    const int64_t first_row = from_end % blocks_per_head_ * schedule_.block_rows;
    block = {sequence_,
             batch_,
             a_.k_heads - 1 - static_cast<int>(from_end / blocks_per_head_),
             first_row,
             static_cast<int>(lesser(schedule_.block_rows, rows_of(a_, sequence_) - first_row)),
             call_.tables};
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

// Calls body(block, the next block or null, layout, scratch) for each block.
template <class Body>
void run_blocks(const Call& call, const Load& load, bool all_sequences, const Body& body) {
  const ForwardLayout layout = lay_out_forward(call.a);
  const auto seats = static_cast<int>(lesser<double>(load.useful_threads(call.seats), load.rows));
  const Schedule schedule =
      schedule_of(load, seats, layout.block_rows, call.simd.panel_rows, all_sequences);

  Tickets tickets;
  run_together(seats, [&](int seat) {
    float* const scratch = call.workspace + int64_t{seat} * layout.floats;
    BlockClaimer claimer(call, schedule, tickets);
    Block next{};
    for (bool more = claimer.claim(next); more;) {
      const Block block = next;
      const bool known = claimer.is_early() && claimer.claim(next);
      body(block, known ? &next : nullptr, layout, scratch);
      more = known || claimer.claim(next);
    }
  });
}

}  // namespace

void clear_scores(const Kernels& simd, const Rows& t, ScoreShape shape, int seats) {
  const int64_t heads = int64_t{shape.sequences} * shape.heads;
  Tickets tickets;
  run_together(static_cast<int>(lesser<int64_t>(seats, heads)), [&](int /*seat*/) {
    for (int64_t i = tickets.draw(1); i < heads; i = tickets.draw(1)) {
      const auto b = static_cast<int>(i / shape.heads);
      const auto head = static_cast<int>(i % shape.heads);
      for (int query = 0; query < shape.queries; ++query) {
        clear(simd, row_of(t, b, query, head, shape.keys));
      }
    }
  });
}

ForwardLayout lay_out_forward(const Attention& a) {
  ForwardLayout layout{lay_out_tile(a), 0, 0, 0};
  const int64_t cached_rows =
      kBlockBytes / int64_t{sizeof(float)} / (layout.head_size + layout.value_size);
  const int64_t rows = lesser<int64_t>(int64_t{a.q_tokens} * a.group(),
                                       keeps_by_query(a) ? kMaxBlockRows : cached_rows);
  layout.block_rows = lesser(round_up(static_cast<int>(rows), kMaxPanelRows), kMaxBlockRows);
  layout.queries = reserve(layout, layout.block_rows * layout.head_size);
  layout.outputs = reserve(layout, layout.block_rows * layout.value_size);
  layout.parked = reserve(layout, a.kept ? layout.block_rows * layout.value_size : 0);
  // Whole vectors of keys, as probabilities are transposed a square at a time.
  const int64_t tile_keys = round_up(lesser(kTileKeys, a.k_tokens), kMaxLanes);
  layout.scores = reserve(layout, tile_keys * kMaxPanelRows);
  return layout;
}

int rows_per_block(const Load& load, int seats, int most_block_rows, int panel_rows) {
  const double rows = clamped<double>(load.rows / least_blocks_for(seats), 1, most_block_rows);
  return round_up(static_cast<int>(rows), panel_rows);
}

int64_t forward_scratch(const Attention& a) { return lay_out_forward(a).floats; }

void run_forward(const Call& call, const Load& load) {
  run_blocks(call, load, false,
             [&](const Block& block, const Block* next, const ForwardLayout& layout,
                 float* scratch) { call.simd.forward(call.a, block, next, layout, scratch); });
}

void run_probs(const Call& call, const Load& load) {
  const Attention& a = call.a;
  clear_scores(call.simd, a.probs, {a.batch, a.q_heads, a.probs_queries, a.probs_keys},
               load.useful_threads(call.seats));
  if (load.rows == 0) return;
  run_blocks(call, load, true,
             [&](const Block& block, const Block* /*next*/, const ForwardLayout& layout,
                 float* scratch) { call.simd.probs(call.a, block, layout, scratch); });
}

}  // namespace flashattn::cpu
