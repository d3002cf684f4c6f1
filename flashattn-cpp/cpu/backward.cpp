// Cuts a backward call into blocks of query rows, and runs them on the threads.
#include <new>

#include "common/features.h"
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

constexpr int kBlockBytes = 640 * 1024;

constexpr Features kAccepted = kBasicFeatures + kScoreFeatures +
                               Features{Feature::kFp32, Feature::kDropout, Feature::kDeterministic,
                                        Feature::kRanges, Feature::kBiasGradient};
// Blocks for each sequence, if each still gets a whole query tile and this much work.
constexpr int kWantedBlocks = 32;
constexpr double kLeastBlockWork = 4 * kThreadWork;
constexpr int kWaveBlocksPerSeat = 64;

// Q and dO in two layouts each, and dQ.
int row_floats(const Attention& a) {
  return 3 * round_up(a.head_size, kMaxPanelRows) + 2 * round_up(a.value_size, kMaxPanelRows);
}

int most_block_rows(const Attention& a) {
  if (keeps_by_query(a)) return kMaxBlockRows;
  const int cached_rows = kBlockBytes / static_cast<int>(sizeof(float)) / row_floats(a);
  return clamped(cached_rows / kQueryTileRows * kQueryTileRows, kQueryTileRows, kMaxBlockRows);
}

// Blocks decide the order of the sums, so they depend neither on the threads nor on the batch.
int64_t block_rows_of(const Attention& a, const Sequence& sequence) {
  const double row_work = (keys_per_query(sequence) + 1.0) * (a.head_size + a.value_size);
  const double rows = greater(static_cast<double>(rows_of(a, sequence)) * a.k_heads / kWantedBlocks,
                              kLeastBlockWork / row_work);
  return round_up(static_cast<int>(clamped<double>(rows, 1, most_block_rows(a))), kQueryTileRows);
}

BackwardLayout lay_out(const Backward& b) {
  const Attention& a = b.a;
  BackwardLayout layout{lay_out_tile(a), row_floats(a), 0, 0, 0, 0, 0, 0, 0};
  const int64_t rows = lesser<int64_t>(int64_t{a.q_tokens} * a.group(), most_block_rows(a));
  layout.block_rows = round_up(static_cast<int>(rows), kMaxPanelRows);
  const int64_t tile_rows = lesser(layout.block_rows, kQueryTileRows);
  const int64_t tile_keys = lesser(kTileKeys, a.k_tokens);
  layout.key_pairs =
      reserve(layout, a.k.type == Type::kBf16 ? pairs_of(tile_keys) * layout.key_pitch : 0);
  layout.panels = reserve(layout, int64_t{layout.block_rows} * layout.row_floats);
  layout.parked = reserve(layout, a.kept ? layout.block_rows * layout.head_size : 0);
  layout.weights = reserve(layout, tile_rows * kPanelEntries);
  layout.d_scores = reserve(layout, tile_rows * kPanelEntries);
  layout.d_keys = reserve(layout, tile_keys * layout.key_pitch);
  layout.d_values = reserve(layout, tile_keys * layout.value_pitch);
  layout.d_bias = reserve(layout, b.d_bias ? layout.block_rows * kTileKeys : 0);
  return layout;
}

// The workspace: fp32 totals of dk and dv, each row's term of d_sinks, the Tables and a sequence's
// spans, a Wave's blocks, and each thread's scratch memory.
struct Memory {
  explicit Memory(const Backward& b) : layout(lay_out(b)) {
    const Attention& a = b.a;
    const uint64_t keys = static_cast<uint64_t>(a.cu_k ? 1 : a.batch) * a.k_tokens * a.k_heads;
    const uint64_t rows = static_cast<uint64_t>(a.cu_q ? 1 : a.batch) * a.q_tokens * a.q_heads;
    const bool may_take_turns = int64_t{a.q_tokens} * a.group() > kQueryTileRows;
    totals_bytes =
        may_take_turns ? keys * (layout.head_size + layout.value_size) * sizeof(float) : 0;
    // A call may have d_sinks though its plan did not.
    tables_at = totals_bytes + (a.sinks ? round_up<uint64_t>(rows * sizeof(float), 64) : 0);
    spans_at = tables_at + Tables::bytes_for(a);
    const uint64_t spans =
        a.has_tables() ? ceil_div<uint64_t>(uint64_t{1} * a.q_tokens * a.group(), kQueryTileRows)
                       : 0;
    common_bytes = spans_at + round_up<uint64_t>(spans * sizeof(Range), 64);
    seat_bytes = kWaveBlocksPerSeat * sizeof(BackwardBlock) + layout.floats * sizeof(float);
  }

  BackwardLayout layout;
  uint64_t totals_bytes;
  uint64_t tables_at;
  uint64_t spans_at;
  uint64_t common_bytes;
  uint64_t seat_bytes;
};

// Whether several rows of scores add to one row of d_bias.
bool shares_bias_rows(const Backward& b) {
  const BiasSums& d_bias = b.d_bias;
  return d_bias && (d_bias.sequences < b.a.batch || d_bias.heads < b.a.q_heads ||
                    (d_bias.queries == 1 && b.a.q_tokens > 1));
}

// Blocks that run in one parallel region. Threads claim them in order, so a block only ever waits
// for one that is already running.
class Wave {
 public:
  Wave(const Backward& b, const Kernels& simd, const BackwardLayout& layout, void* memory,
       int seats)
      : b_(b),
        simd_(simd),
        layout_(layout),
        seats_(seats),
        capacity_(seats * kWaveBlocksPerSeat),
        blocks_(static_cast<BackwardBlock*>(memory)),
        scratch_(reinterpret_cast<float*>(blocks_ + capacity_)) {}

  // Adds a block, whose turn follows that of the one added k_heads before. Runs a full wave first.
  BackwardBlock& add(const Block& rows) {
    if (count_ == capacity_) run();
    auto* const block = new (blocks_ + count_) BackwardBlock{};
    static_cast<Block&>(*block) = rows;
    block->earlier = count_ >= b_.a.k_heads ? block - b_.a.k_heads : nullptr;
    block->previous = count_ > 0 && shares_bias_rows(b_) ? block - 1 : nullptr;
    ++count_;
    return *block;
  }

  void run() {
    Tickets tickets;
    run_together(clamped(count_, 1, seats_), [&](int seat) {
      for (int64_t i = tickets.draw(1); i < count_; i = tickets.draw(1)) {
        simd_.backward(b_, blocks_[i], layout_, scratch_ + int64_t{seat} * layout_.floats);
      }
    });
    count_ = 0;
  }

 private:
  const Backward& b_;
  const Kernels& simd_;
  const BackwardLayout& layout_;
  int seats_;
  int capacity_;
  BackwardBlock* blocks_;
  float* scratch_;
  int count_ = 0;
};

// The keys at which each block of a sequence takes turns, in a call with tables. As in a band, both
// ends grow from block to block, and no visible key is left out.
void find_spans(const Attention& a, Block block, int64_t step, Range* spans) {
  const Range visible = block.sequence.seen_keys();
  const int64_t rows = rows_of(a, block.sequence);
  const int64_t count = ceil_div(rows, step);
  int end = visible.begin;
  for (int64_t i = 0; i < count; ++i) {
    block.first_row = i * step;
    block.rows = static_cast<int>(lesser(step, rows - block.first_row));
    const Range own =
        block.tables->span_of(block.batch, block.sequence, queries_of_block(a, block));
    end = greater(end, own.end);
    spans[i] = {own.size() > 0 ? own.begin : visible.end, end};
  }
  int begin = visible.end;
  for (int64_t i = count - 1; i >= 0; --i) {
    spans[i].end = greater(spans[i].end, begin);
    begin = spans[i].begin = i > 0 ? lesser(spans[i].begin, begin) : visible.begin;
  }
}

// The parts of the workspace that blocks have in common.
struct Shared {
  Rows totals;
  Rows sink_terms;
  const Tables* tables;
  Range* spans;
};

// Adds a sequence's blocks, last rows first, as those take longest under a causal mask. Key heads
// alternate, so that concurrent blocks seldom wait for each other.
void add_blocks(const Attention& a, int b, const Shared& shared, Wave& wave) {
  const Sequence sequence = read_sequence(a, b);
  const int64_t rows = rows_of(a, sequence);
  const int64_t step = block_rows_of(a, sequence);
  const auto block_at = [&](int64_t first_row, int k_head) {
    return Block{
        sequence,     b, k_head, first_row, static_cast<int>(lesser(step, rows - first_row)),
        shared.tables};
  };
  const bool has_spans = a.has_tables() && !a.kept && rows > step;
  if (has_spans) find_spans(a, block_at(0, 0), step, shared.spans);
  const auto keys_at = [&](int64_t first_row) {
    if (first_row < 0 || first_row >= rows) return Range{0, 0};
    const Range keys =
        has_spans ? shared.spans[first_row / step] : keys_of_block(a, block_at(first_row, 0));
    const Range visible = sequence.seen_keys();
    if (!a.kept) return in_steps(keys, kTileKeys, visible);
    return overlap(in_steps(keys, kKeptTileKeys, {0, visible.end}), visible);
  };
  for (int64_t first_row = round_up(rows, step) - step; first_row >= 0; first_row -= step) {
    const Range keys[] = {keys_at(first_row + step), keys_at(first_row), keys_at(first_row - step)};
    for (int k_head = 0; k_head < a.k_heads; ++k_head) {
      BackwardBlock& block = wave.add(block_at(first_row, k_head));
      block.earlier_keys = keys[0];
      block.keys = keys[1];
      block.later_keys = keys[2];
      block.totals = rows > step ? &number_of(shared.totals, b, sequence.k_start, k_head) : nullptr;
      block.sink_terms = shared.sink_terms;
    }
  }
}

// A packed fp32 tensor of [batch, heads, tokens, channels].
Rows heads_first(void* data, bool is_ragged, int64_t heads, int64_t tokens, int64_t channels) {
  return {data,     Type::kFp32,       is_ragged ? 0 : heads * tokens * channels,
          channels, tokens * channels, 1};
}

// Zeroes the tokens of a gradient that no block writes.
class Gaps {
 public:
  Gaps(const Kernels& simd, const Rows& tensor, bool is_ragged, int tokens, int heads, int channels)
      : simd_(simd),
        tensor_(tensor),
        is_ragged_(is_ragged),
        tokens_(tokens),
        heads_(heads),
        channels_(channels) {}

  // Sequences come in order.
  void leave_out(int b, Range written) {
    if (written.size() > 0) {
      clear_up_to(b, written.begin);
      next_ = greater(next_, written.end);
    }
    if (is_ragged_) return;
    clear_up_to(b, tokens_);
    next_ = 0;
  }

  void finish() {
    if (is_ragged_) clear_up_to(0, tokens_);
  }

 private:
  void clear_up_to(int b, int end) {
    for (; next_ < end; ++next_) {
      for (int head = 0; head < heads_; ++head)
        clear(simd_, row_of(tensor_, b, next_, head, channels_));
    }
  }

  const Kernels& simd_;
  const Rows& tensor_;
  bool is_ragged_;
  int tokens_;
  int heads_;
  int channels_;
  int next_ = 0;
};

void clear_gaps(const Backward& call, const Kernels& simd) {
  const Attention& a = call.a;
  Gaps dq(simd, call.dq, static_cast<bool>(a.cu_q), a.q_tokens, a.q_heads, a.head_size);
  Gaps dk(simd, call.dk, static_cast<bool>(a.cu_k), a.k_tokens, a.k_heads, a.head_size);
  Gaps dv(simd, call.dv, static_cast<bool>(a.cu_k), a.k_tokens, a.k_heads, a.value_size);
  for (int b = 0; b < a.batch; ++b) {
    const Sequence s = read_sequence(a, b);
    const Range keys = s.seen_keys();
    dq.leave_out(b, {s.q_start, s.q_start + s.q_len});
    for (Gaps* gaps : {&dk, &dv})
      gaps->leave_out(b, {s.k_start + keys.begin, s.k_start + keys.end});
  }
  for (Gaps* gaps : {&dq, &dk, &dv}) gaps->finish();
}

void sum_d_sinks(const Backward& call, const Rows& terms, int seats) {
  const Attention& a = call.a;
  Tickets tickets;
  run_together(lesser(seats, a.q_heads), [&](int /*seat*/) {
    for (int64_t head = tickets.draw(1); head < a.q_heads; head = tickets.draw(1)) {
      double sum = 0;
      for (int b = 0; a.q_tokens > 0 && b < a.batch; ++b) {
        const Sequence s = read_sequence(a, b);
        for (int i = 0; i < s.q_len; ++i)
          sum += number_of(terms, b, s.q_start + i, static_cast<int>(head));
      }
      call.d_sinks[head] = static_cast<float>(sum);
    }
  });
}

int useful_threads(const Attention& a) {
  return a.batch > 0 ? upper_bound(a).useful_threads(threads()) : 1;
}

}  // namespace

void BackwardBlock::await_turn(Range tile) const {
  if (earlier != nullptr && tile.size() > 0 && earlier_keys.contains(tile.begin)) {
    await_progress(earlier->added, tile.end);
  }
}

void BackwardBlock::end_turn(Range tile) { added.store(tile.end, std::memory_order_release); }

void BackwardBlock::await_bias_turn(int end) const {
  if (previous != nullptr) await_progress(previous->biased, end);
}

void BackwardBlock::end_bias_turn(int end) { biased.store(end, std::memory_order_release); }

void plan_backward(const Queue& /*queue*/, const Backward& b, flashattn_plan& plan) {
  require_accepted(features_of(b), kAccepted);
  const Memory memory(b);
  add_kernel(plan, {FLASHATTN_KERNEL_BACKWARD},
             memory.common_bytes + memory.seat_bytes * useful_threads(b.a));
  describe(plan, "cpu %s %s backward, tiles of %d rows x %d keys%s", instruction_set(),
           name_of(b.a.q.type), kQueryTileRows, tile_keys_of(b.a), walk_text(b.a));
}

void backward(const Queue& /*queue*/, const Backward& call, Workspace workspace) {
  require_accepted(features_of(call), kAccepted);
  const Attention& a = call.a;
  const Kernels& simd = kernels();
  const Memory memory(call);
  require_workspace(workspace, memory.common_bytes + memory.seat_bytes);
  const auto seats = static_cast<int>(lesser<uint64_t>(
      useful_threads(a), (workspace.bytes - memory.common_bytes) / memory.seat_bytes));
  auto* const bytes = static_cast<char*>(workspace.data);
  const Rows totals = heads_first(bytes, static_cast<bool>(a.cu_k), a.k_heads, a.k_tokens,
                                  memory.layout.head_size + memory.layout.value_size);
  const Rows sink_terms =
      heads_first(bytes + memory.totals_bytes, static_cast<bool>(a.cu_q), a.q_heads, a.q_tokens, 1);

  const Tables tables(a, bytes + memory.tables_at);
  const Shared shared{totals, sink_terms, a.has_tables() ? &tables : nullptr,
                      reinterpret_cast<Range*>(bytes + memory.spans_at)};
  clear_gaps(call, simd);
  if (call.d_bias) clear_scores(simd, call.d_bias.rows, call.d_bias, seats);
  Wave wave(call, simd, memory.layout, bytes + memory.common_bytes, seats);
  for (int b = 0; b < a.batch; ++b) {
    check_lists(a, b);
    add_blocks(a, b, shared, wave);
  }
  wave.run();
  if (call.d_sinks) sum_d_sinks(call, sink_terms, seats);
}

}  // namespace flashattn::cpu
