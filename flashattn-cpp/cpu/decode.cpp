// Split-KV decoding: cuts sequences with few query rows into Bundles, and their keys into splits.
#include <atomic>

#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// Splits decide the order of the sums, so they depend only on a sequence's own length and blocks.
constexpr int kLeastSplitKeys = 512;
constexpr int kWaveBundles = 256;

int count_splits(int keys) { return clamped(keys / kLeastSplitKeys, 1, kMaxSplits); }

// Estimates how many of `keys` a bundle reads, from its last query and first head.
int keys_read(const Attention& a, const Bundle& bundle, Range keys) {
  if (!a.kept || keys.size() == 0) return keys.size();
  const KeptRow row =
      a.kept.row(bundle.batch, bundle.k_heads.begin * a.group(), bundle.sequence.q_len - 1);
  const Range blocks{keys.begin / a.kept.keys, ceil_div(keys.end, a.kept.keys)};
  int64_t kept = 0;
  if (row.is_list) {
    kept = row.entries_before(blocks.end) - row.entries_before(blocks.begin);
  } else {
    for (int block = blocks.begin; block < blocks.end; ++block) kept += row.keeps(block) ? 1 : 0;
  }
  return static_cast<int>(clamped<int64_t>(kept * a.kept.keys, 0, keys.size()));
}

int64_t most_quads(const Attention& a) {
  const int64_t rows = lesser<int64_t>(most_rows(a), kMaxBundleRows);
  return lesser<int64_t>(a.k_heads * ceil_div<int64_t>(rows, kQuadRows),
                         kMaxBundleRows / kQuadRows);
}

ForwardLayout lay_out_wide(const Attention& a) {
  ForwardLayout layout{lay_out_tile(a), 0, 0, 0};
  layout.block_rows =
      round_up(static_cast<int>(lesser<int64_t>(most_rows(a), kMaxBundleRows)), kMaxPanelRows);
  layout.queries = reserve(layout, layout.block_rows * layout.head_size);
  layout.scores = reserve(layout, int64_t{kWideKeys} * kMaxPanelRows);
  return layout;
}

// The workspace: each thread's scratch memory, which ends with the partial result of an unsplit
// bundle; then a pool of partial results for split bundles.
struct Memory {
  explicit Memory(const Attention& a) {
    constexpr int kPart = 64;  // keeps threads' memory on cache lines of its own
    const int64_t head_size = round_up(a.head_size, 2 * kMaxLanes);
    const int64_t value_size = round_up(a.value_size, 2 * kMaxLanes);
    layout.query_floats = kQuadRows * head_size;
    layout.quad_floats = kQuadRows * value_size + kPart;
    layout.partial_floats = most_quads(a) * layout.quad_floats;
    layout.staging = most_quads(a) * layout.query_floats;
    own_partial = layout.staging + kDecodeKeys * (head_size + value_size);
    if (is_wide(a, most_rows(a))) {
      layout.wide = lay_out_wide(a);
      layout.partial_floats =
          greater(layout.partial_floats,
                  layout.wide.block_rows * (layout.wide.value_size + kSavedRowFloats));
      own_partial = greater<int64_t>(own_partial, layout.wide.floats);
    }
    scratch_floats = own_partial + layout.partial_floats;
    const int splits = count_splits(most_keys_seen(a));
    pooled_per_seat = splits > 1 ? splits : 0;
  }

  DecodeLayout layout{};
  int64_t own_partial;
  int64_t scratch_floats;
  int pooled_per_seat;
};

// The bundles of one parallel region: as many as the pool has room for. Each split is a task, and
// the thread that finishes a bundle's last split merges them all.
class Wave {
 public:
  Wave(const Call& call, int seats) : call_(call), memory_(call.a), seats_(seats) {}

  // Runs a full wave first.
  void add(const Bundle& bundle, Range keys) {
    const int splits = count_splits(keys_read(call_.a, bundle, keys));
    const int pooled = splits > 1 ? splits : 0;
    if (count_ == kWaveBundles || pooled_ + pooled > seats_ * memory_.pooled_per_seat) run();
    Job& job = jobs_[count_++];
    job.bundle = bundle;
    job.keys = keys;
    job.splits = splits;
    job.first_piece = pieces_;
    job.first_partial = pooled_;
    job.unfinished.store(splits, std::memory_order_relaxed);
    pieces_ += splits;
    pooled_ += pooled;
  }

  void run() {
    Tickets tickets;
    run_together(clamped(pieces_, 1, seats_), [&](int seat) {
      Job* job = jobs_;
      for (int64_t piece = tickets.draw(1); piece < pieces_; piece = tickets.draw(1)) {
        while (piece >= job->first_piece + job->splits) ++job;
        run_split(*job, static_cast<int>(piece) - job->first_piece, seat);
      }
    });
    count_ = pieces_ = pooled_ = 0;
  }

 private:
  struct Job {
    Bundle bundle;
    Range keys;
    int splits;
    int first_piece;
    int first_partial;
    std::atomic<int> unfinished;
  };

  void run_split(Job& job, int split, int seat) const {
    const DecodeLayout& layout = memory_.layout;
    float* const scratch = call_.workspace + seat * memory_.scratch_floats;
    float* const pool = call_.workspace + seats_ * memory_.scratch_floats;
    float* const partials = job.splits > 1 ? pool + job.first_partial * layout.partial_floats
                                           : scratch + memory_.own_partial;
    const int size = round_up(ceil_div(job.keys.size(), job.splits), kDecodeKeys);
    const int begin = job.keys.begin + split * size;
    const auto decode = job.bundle.is_wide ? call_.simd.decode_wide : call_.simd.decode;
    decode(call_.a, job.bundle, {begin, lesser(begin + size, job.keys.end)}, layout, scratch,
           partials + split * layout.partial_floats);
    if (job.unfinished.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    if (job.bundle.is_wide) {
      call_.simd.merge_wide(call_.a, job.bundle, layout, scratch, partials, job.splits);
    } else {
      call_.simd.merge(call_.a, job.bundle, layout, partials, job.splits);
    }
  }

  const Call& call_;
  Memory memory_;
  int seats_;
  Job jobs_[kWaveBundles];
  int count_ = 0;
  int pieces_ = 0;
  int pooled_ = 0;
};

// Cuts `bundle`, which has all of a sequence's rows, into wide bundles.
void add_wide(const Attention& a, Bundle bundle, Range keys, Wave& wave) {
  const int rows = bundle.rows;
  bundle.is_wide = true;
  for (int head = 0; head < a.k_heads; ++head) {
    bundle.k_heads = {head, head + 1};
    for (bundle.first_row = 0; bundle.first_row < rows; bundle.first_row += kMaxBundleRows) {
      bundle.rows = lesser(rows - bundle.first_row, kMaxBundleRows);
      wave.add(bundle, overlap(keys, keys_of_block(a, bundle.as_block())));
    }
  }
}

// Cuts it into bundles of either kind, whose splits cost about `piece_work` at most.
void add_bundles(const Attention& a, Bundle bundle, int first_key, double piece_work, Wave& wave) {
  const Range queries{0, bundle.sequence.q_len};
  Range keys = bundle.tables != nullptr
                   ? bundle.tables->span_of(bundle.batch, bundle.sequence, queries)
                   : bundle.sequence.keys_of_any(queries);
  keys.begin = greater(keys.begin, first_key);
  if (is_wide(a, bundle.rows)) return add_wide(a, bundle, keys, wave);

  // More heads give a bundle longer contiguous reads, but every thread needs work. A latent head
  // goes alone, so that its tile is still cached for P * V.
  Load split;
  split.add(a, 1, bundle.rows, static_cast<double>(keys.size()) / count_splits(keys.size()));
  const bool walk_alike = (!a.kept || a.kept.heads == a.q_heads) && !a.tables_differ_by_head();
  const int room =
      walk_alike && !a.values_from_keys ? kMaxBundleRows / kQuadRows / bundle.quads_per_head() : 1;
  const auto most_heads =
      static_cast<int>(clamped<double>(a.k_heads * (piece_work / split.work), 1, room));
  const int heads = ceil_div(a.k_heads, ceil_div(a.k_heads, most_heads));
  for (int head = 0; head < a.k_heads; head += heads) {
    bundle.k_heads = {head, lesser(head + heads, a.k_heads)};
    wave.add(bundle, keys);
  }
}

// One query, with its list of indices up to the last valid entry; empty if any entry is bad.
Bundle listed_query(const Attention& a, int b, const Sequence& sequence, int query) {
  Bundle bundle{as_listed(a, sequence),
                b,
                {},
                a.group(),
                0,
                false,
                {sequence.k_start, sequence.k_start + sequence.k_len},
                nullptr};
  Sequence& own = bundle.sequence;
  own.q_start += query;
  own.q_len = 1;
  int end = 0;
  bool is_bad = false;
  for (int i = 0; i < own.k_len && !is_bad; ++i) {
    const ListedKey::State state = bundle.listed(a, i).state;
    if (state == ListedKey::kFound) end = i + 1;
    is_bad = state == ListedKey::kBad;
  }
  own.k_len = is_bad ? 0 : end;
  return bundle;
}

void add_sequence(const Call& call, const Remainder& remainder, double piece_work, Wave& wave) {
  const Attention& a = call.a;
  const auto& [b, sequence, first_key] = remainder;
  if (a.indices) {
    for (int query = 0; query < sequence.q_len; ++query) {
      add_bundles(a, listed_query(a, b, sequence, query), first_key, piece_work, wave);
    }
  } else {
    const auto rows = static_cast<int>(rows_of(a, sequence));
    add_bundles(a, {sequence, b, {}, rows, 0, false, {}, call.tables}, first_key, piece_work, wave);
  }
}

// Runs those of remainder(0) to remainder(count - 1) that decode.
template <class Remainders>
void run_each(const Call& call, const Load& load, int count, const Remainders& remainder) {
  const int seats = load.useful_threads(call.seats);
  const double piece_work = seats == 1 ? load.work : load.work / (seats * kPiecesPerThread);
  Wave wave(call, seats);
  for (int i = 0; i < count; ++i) {
    const Remainder next = remainder(i);
    const int queries = next.sequence.q_len;
    if (queries > 0 && decodes(call.a, queries)) add_sequence(call, next, piece_work, wave);
  }
  wave.run();
}

}  // namespace

int64_t decode_scratch(const Attention& a) {
  const Memory memory(a);
  return memory.scratch_floats + memory.pooled_per_seat * memory.layout.partial_floats;
}

void run_decode(const Call& call, const Load& load) {
  run_each(call, load, call.a.batch, [&](int b) { return Remainder{b, call.sequence(b), 0}; });
}

void run_decode(const Call& call, const Remainder* remainders, int count) {
  Load load;
  for (int i = 0; i < count; ++i) {
    const auto& [b, sequence, first_key] = remainders[i];
    load.add(call.a, 1, static_cast<double>(rows_of(call.a, sequence)),
             greater(keys_per_query(sequence) - first_key, 0));
  }
  run_each(call, load, count, [&](int i) { return remainders[i]; });
}

}  // namespace flashattn::cpu
