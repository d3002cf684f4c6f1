// Block selection: divides the lists among threads, and unites the rows' choices in each.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

constexpr int kRankedRows = 256;  // at once

// Clears the options that play no part in the choice.
Select plain(Select s) {
  Attention& a = s.a;
  a.scale = 1;
  a.window_left = kUnbounded;
  a.chunk = 0;
  a.dropout.gain = 1;
  a.bias = a.mask = {};
  a.ranges = {};
  a.value_size = 0;
  return s;
}

// A thread's memory: the kernel's scratch, the rankings of a block's rows, and room to unite those
// with a list.
struct Memory {
  explicit Memory(const Select& s) : layout{lay_out_tile(s.a), 0, 0} {
    const Attention& a = s.a;
    const int64_t rows = clamped<int64_t>(int64_t{a.q_tokens} * a.group(), 1, kRankedRows);
    layout.block_rows = round_up(static_cast<int>(rows), kMaxPanelRows);
    layout.queries = reserve(layout, layout.block_rows * layout.head_size);
    layout.scores = reserve(layout, int64_t{kTileKeys} * kMaxPanelRows);
    const int64_t choices = int64_t{layout.block_rows} * s.best_blocks;
    rankings = reserve(layout, choices * int64_t{sizeof(Ranked) / sizeof(float)});
    united = reserve(layout, choices + lesser(a.kept.entries, ceil_div(a.k_tokens, a.kept.keys)));
  }

  uint64_t scratch_bytes() const { return sizeof(float) * static_cast<uint64_t>(layout.floats); }

  SelectLayout layout;
  int rankings;
  int united;
};

int useful_threads(const Select& s) {
  Attention scored = s.a;
  scored.k_tokens = s.a.k_tokens / s.a.kept.keys;
  return upper_bound(scored).useful_threads(threads());
}

// Writes the lists of some neighbouring blocks of queries.
class ListWriter {
 public:
  ListWriter(const Select& s, const Call& call, const Memory& memory, int seat)
      : s_(s),
        a_(s.a),
        call_(call),
        layout_(memory.layout),
        scratch_(call.workspace + int64_t{seat} * layout_.floats),
        rankings_(reinterpret_cast<Ranked*>(scratch_ + memory.rankings)),
        united_(reinterpret_cast<int32_t*>(scratch_ + memory.united)) {}

  // No other key head shares a list with these.
  void write(int line, Range runs, Range k_heads) const {
    while (runs.size() > 0) {
      const auto at = [&](int i) { return s_.locate(line, runs.begin + i, a_.kept.queries); };
      const QueryRun first = at(0);
      const int count = 1 + last_where(runs.size(), [&](int i) { return at(i).b == first.b; });
      write_sequence(first.b, {first.index, first.index + count}, k_heads);
      runs.begin += count;
    }
  }

 private:
  using List = Strided<int32_t>;

  void write_sequence(int b, Range query_blocks, Range k_heads) const {
    const Sequence sequence = call_.sequence(b);
    const int group = a_.group();
    for (int i = query_blocks.begin; i < query_blocks.end; ++i) {
      for (int head = k_heads.begin * group; head < k_heads.end * group; head += a_.kept.heads) {
        start(list_of(b, i, head), sequence, queries_of(sequence, {i, i + 1}));
      }
    }
    if (s_.best_blocks == 0 || sequence.k_len <= a_.kept.keys || is_dense(sequence)) return;

    const Range queries = queries_of(sequence, query_blocks);
    const int64_t end = int64_t{queries.end} * group;
    for (int k_head = k_heads.begin; k_head < k_heads.end; ++k_head) {
      for (int64_t row = int64_t{queries.begin} * group; row < end; row += layout_.block_rows) {
        const auto rows = static_cast<int>(lesser<int64_t>(layout_.block_rows, end - row));
        const Block block{sequence, b, k_head, row, rows};
        call_.simd.rank_blocks(s_, block, layout_, scratch_, rankings_);
        add_choices(block);
      }
    }
  }

  bool is_dense(const Sequence& sequence) const { return sequence.k_len < s_.dense_below; }

  List list_of(int b, int query_block, int head) const {
    const Rows& lists = a_.kept.rows;
    return {
        static_cast<int32_t*>(lists.data) + a_.kept.offset(b, query_block, head / a_.kept.heads),
        lists.channel_stride};
  }

  Range queries_of(const Sequence& sequence, Range query_blocks) const {
    const auto first_of = [&](int i) {
      return static_cast<int>(clamped<int64_t>(int64_t{i} * a_.kept.queries, 0, sequence.q_len));
    };
    return {first_of(query_blocks.begin), first_of(query_blocks.end)};
  }

  // Writes the blocks that some queries take whatever the scores are, and then -1.
  void start(List list, const Sequence& sequence, Range queries) const {
    int count = 0;
    const auto take = [&](int begin, int end) {
      for (int i = begin; i < end && count < a_.kept.entries; ++i) list[count++] = i;
    };
    if (queries.size() > 0) {
      const int end = own_block(a_, sequence, queries.end - 1) + 1;
      const int first = is_dense(sequence) ? end : lesser(s_.first_blocks, end);
      take(0, first);
      take(greater(own_block(a_, sequence, queries.begin) + 1 - s_.newest_blocks, first), end);
    }
    while (count < a_.kept.entries) list[count++] = -1;
  }

  // Adds the rankings of a block's rows to their lists.
  void add_choices(const Block& block) const {
    const int group = a_.group();
    const int sharing = lesser<int>(a_.kept.heads, group);
    const int64_t list_rows = int64_t{a_.kept.queries} * group;
    const int64_t end = block.first_row + block.rows;
    for (int64_t i = block.first_row / list_rows; i * list_rows < end; ++i) {
      const int64_t from = greater(i * list_rows, block.first_row);
      const int64_t to = lesser((i + 1) * list_rows, end);
      for (int member = 0; member < group; member += sharing) {
        int32_t* last = united_;
        for (int64_t first = from - from % group + member; first < to; first += group) {
          for (int64_t row = greater(first, from); row < lesser(first + sharing, to); ++row) {
            last = copy_ranking(static_cast<int>(row - block.first_row), last);
          }
        }
        unite(list_of(block.batch, static_cast<int>(i), block.k_head * group + member), last);
      }
    }
  }

  int32_t* copy_ranking(int row, int32_t* to) const {
    const Ranked* const ranking = rankings_ + int64_t{row} * s_.best_blocks;
    for (int i = 0; i < s_.best_blocks && ranking[i].block >= 0; ++i) *to++ = ranking[i].block;
    return to;
  }

  // Adds the blocks from united_ to `last` to a list.
  void unite(List list, int32_t* last) const {
    if (last == united_) return;
    for (int i = 0; i < a_.kept.entries && list[i] >= 0; ++i) *last++ = list[i];
    std::sort(united_, last);
    const int64_t count = lesser<int64_t>(std::unique(united_, last) - united_, a_.kept.entries);
    for (int64_t i = 0; i < count; ++i) list[i] = united_[i];
  }

  const Select& s_;
  const Attention& a_;
  const Call& call_;
  const SelectLayout& layout_;
  float* scratch_;
  Ranked* rankings_;
  int32_t* united_;
};

}  // namespace

void plan_select(const Queue& /*queue*/, const Select& given, flashattn_plan& plan) {
  const Select s = plain(given);
  add_kernel(plan, {FLASHATTN_KERNEL_SELECT},
             Memory(s).scratch_bytes() * static_cast<uint64_t>(useful_threads(s)));
  describe(plan, "cpu %s %s select, panels of %d rows x %d summaries", instruction_set(),
           name_of(s.a.q.type), kernels().panel_rows, kTileKeys);
}

void select(const Queue& /*queue*/, const Select& given, Workspace workspace) {
  const Select s = plain(given);
  const Attention& a = s.a;
  const Memory memory(s);
  require_workspace(workspace, memory.scratch_bytes());
  const auto seats = static_cast<int>(
      lesser<uint64_t>(useful_threads(s), workspace.bytes / memory.scratch_bytes()));
  Call call{a, kernels(), static_cast<float*>(workspace.data), seats, false};
  for (int b = 0; b < a.batch; ++b) call.has_bad_keys |= !check_pages(a, b, read_sequence(a, b));

  // A task has whole lists. The last queries, which have most blocks to rank, come first.
  const int heads = ceil_div<int>(a.kept.heads, a.group());
  const int step = greater(kRankedRows / a.group() / a.kept.queries, 1);
  const int64_t head_pieces = a.k_heads / heads;
  const int64_t query_pieces = ceil_div<int64_t>(s.list_runs(), step);
  const int64_t pieces = s.lines() * head_pieces * query_pieces;
  Tickets tickets;
  run_together(static_cast<int>(lesser<int64_t>(seats, pieces)), [&](int seat) {
    const ListWriter writer(s, call, memory, seat);
    for (int64_t i = tickets.draw(1); i < pieces; i = tickets.draw(1)) {
      const int first = static_cast<int>(query_pieces - 1 - i % query_pieces) * step;
      const int head = static_cast<int>(i / query_pieces % head_pieces) * heads;
      writer.write(static_cast<int>(i / query_pieces / head_pieces),
                   {first, lesser(first + step, s.list_runs())}, {head, head + heads});
    }
  });
}

}  // namespace flashattn::cpu
