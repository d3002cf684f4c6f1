// Finds the keys that several tables together, or ranges, show to any query. A warp takes 32
// queries, one in each lane, through a part of their keys.
#include "gpu/device/launch.cuh"
#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/survey/survey.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;

struct Shares {
  int parts;   // of the keys
  int groups;  // of queries
  int heads;
  int sequences;

  FA_INLINE int64_t count() const { return int64_t{parts} * groups * heads * sequences; }
};

// Of the 32 keys from `key` on, those that the bias leaves to a lane's query that has them in
// `shown`. It looks only for the `wanted` ones, a query at a time.
FA_DEVICE uint32_t left_by_bias(const Attention& a, int b, int head, int first_query, int key,
                                uint32_t shown, uint32_t wanted) {
  uint32_t found = 0;
#pragma unroll 1
  for (uint32_t asking; (asking = ballot((shown & wanted & ~found) != 0)) != 0;) {
    const int lane = lowest_one(asking);
    const bool is_asked = (shuffle(shown, lane) >> lane_index() & 1) != 0;
    found |= ballot(is_asked && bias_shows(a, b, head, first_query + lane, key + lane_index()));
    if (lane_index() == lane) shown = 0;
  }
  return found;
}

// Neighbours whose ranges overlap make one run of keys, which the lanes set a word each.
FA_DEVICE void add_ranges(const Attention& a, const Sequence& s, int b, int head, Range queries,
                          uint32_t* seen) {
  if (s.k_len == 0) return;
  const RangeRow row = a.ranges.row(b, head, lesser(queries.begin + lane_index(), queries.end - 1));
  const bool is_bad = row.is_bad();
  if (is_bad) a.faults->raise(Fault::kRanges, b);
  for (int i = 0; i < row.count; ++i) {
    const Range own = is_bad ? Range{0, 0} : overlap(row.at(i), {0, s.k_len});
    const Range before{shuffle_up(own.begin, 1), shuffle_up(own.end, 1)};
    const bool joins = lane_index() > 0 && overlap(own, before).size() > 0;
    const int run = count_ones(ballot(!joins) << (kLanes - 1 - lane_index()));
    for (uint32_t left = ballot(own.size() > 0); left != 0;) {
      const bool is_in = run == shuffle(run, lowest_one(left));
      const Range keys{min_of_lanes(is_in ? own.begin : INT32_MAX),
                       max_of_lanes(is_in ? own.end : 0)};
      for (int word = keys.begin / 32 + lane_index(); 32 * word < keys.end; word += kLanes)
        atomicOr(seen + word, word_of(keys, 32 * word));
      left &= ~ballot(is_in);
    }
  }
}

FA_DEVICE void add_share(const Attention& a, const Shares& shares, int64_t share) {
  const auto part = static_cast<int>(share % shares.parts);
  const auto first_query = static_cast<int>((share /= shares.parts) % shares.groups) * kLanes;
  const auto head = static_cast<int>((share /= shares.groups) % shares.heads);
  const auto b = static_cast<int>(share / shares.heads);
  const Sequence s = read_sequence(a, b);
  const Range queries{first_query, lesser(first_query + kLanes, s.q_len)};
  if (queries.size() == 0) return;
  uint32_t* const seen = a.survey.seen_words(b, head / a.survey.group);
  if (has_only_ranges(a)) return add_ranges(a, s, b, head, queries, seen);
  const Range keys = within_ranges(a, s, b, head, queries, {0, s.k_len});
  if (keys.size() == 0) return;

  const int query = first_query + lane_index();
  const int words = ceil_div(keys.end, 32) - keys.begin / 32;
  const int each = ceil_div(words, shares.parts);
#pragma unroll 1
  for (int i = part * each; i < lesser((part + 1) * each, words); ++i) {
    const int key = (keys.begin / 32 + i) * 32;
    uint32_t shown = query < s.q_len ? word_of(Range{0, s.k_len}, key) : 0;
    if (shown != 0 && a.mask.data != nullptr) shown &= a.survey.mask_word(b, head, query, key);
    if (shown != 0 && a.ranges) shown &= word_of(a.ranges.row(b, head, query), key);
    const uint32_t found =
        a.bias.data == nullptr
            ? or_of_lanes(shown)
            : left_by_bias(a, b, head, first_query, key, shown, ~load_past_l1(seen + key / 32));
    if (lane_index() == 0 && found != 0) atomicOr(seen + key / 32, found);
  }
}

__global__ void __launch_bounds__(kThreads)
    seen_kernel(const __grid_constant__ Attention a, const __grid_constant__ Shares shares) {
  await_predecessor();
  for (int64_t share = int64_t{blockIdx.x} * kWarps + warp_index(); share < shares.count();
       share += int64_t{gridDim.x} * kWarps) {
    add_share(a, shares, share);
  }
}

// A memset would keep the launches before and after it from overlapping.
__global__ void __launch_bounds__(kThreads) clear_kernel(uint32_t* words, int64_t count) {
  await_predecessor();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads) {
    words[i] = 0;
  }
}

Grid grid_for(const Queue& queue, int64_t warps) {
  const int64_t blocks = ceil_div<int64_t>(warps, kWarps);
  return {static_cast<int>(lesser<int64_t>(blocks, 1024 * queue.multiprocessors)), kThreads};
}

}  // namespace

void clear_seen_keys(const Queue& queue, const Attention& a) {
  const int64_t count = a.survey.seen_size;
  launch<clear_kernel>(queue, grid_for(queue, ceil_div<int64_t>(count, kLanes)),
                       static_cast<uint32_t*>(a.survey.seen.data), count);
}

void find_seen_keys(const Queue& queue, const Attention& a) {
  constexpr int kWarpsToFill = 32;  // a multiprocessor
  Shares shares{1, a.tables_differ_by_query() ? ceil_div(a.survey.queries, kLanes) : 1,
                a.tables_differ_by_head() ? a.q_heads : 1,
                a.survey.seen.batch_stride != 0 ? a.batch : 1};
  if (!has_only_ranges(a)) {
    shares.parts = static_cast<int>(clamped<int64_t>(
        kWarpsToFill * queue.multiprocessors / shares.count(), 1, ceil_div(a.survey.keys, 32)));
  }
  clear_seen_keys(queue, a);
  launch<seen_kernel>(queue, grid_for(queue, shares.count()), a, shares);
}

}  // namespace flashattn::gpu::nvidia
