#include <cinttypes>

#include "common/tree.h"
#include "gpu/device/block.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/schedule.h"

namespace flashattn::gpu {
namespace {

// Of the one block. A large one cannot start beside the kernel ahead of it.
constexpr int kFewThreads = 256;
constexpr int kManyThreads = 1024;
constexpr int64_t kMaxTiles = int64_t{1} << 30;
// The K and V of a section (order_tiles) should fit this much of L2, which also holds the next
// section's, and may keep a copy in each of two partitions.
constexpr int64_t kSectionBytes = int64_t{8} << 20;

// The warps check the pages and the parents of the block's sequences, the first of which is
// `first`. If those are few, each is cut into slices.
template <int kThreads>
FA_DEVICE void check_sequences(const Attention& a, int first, Sequence& own) {
  constexpr int kWarps = kThreads / kLanes;
  __shared__ Sequence sequences[kThreads];
  __shared__ int faults[kThreads];
  sequences[threadIdx.x] = own;
  faults[threadIdx.x] = 0;
  __syncthreads();
  const int count = lesser(a.batch - first, kThreads);
  const int slices = greater(kWarps / count, 1);
  for (int item = warp_index(); item < count * slices; item += kWarps) {
    const int i = item / slices;
    const Sequence sequence = sequences[i];
    const int from = item % slices * kLanes + lane_index();
    if (!check_pages(a, first + i, sequence, from, slices * kLanes) ||
        !check_parents(a, first + i, sequence, from, slices * kLanes)) {
      atomicAdd(&faults[i], 1);
    }
  }
  __syncthreads();
  if (faults[threadIdx.x] > 0) own = without_keys(own);
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    schedule_kernel(const __grid_constant__ Attention a, const Schedule schedule,
                    int least_queries) {
  prefetch_parameters(a);
  await_predecessor();
  const Tiling& tiling = schedule.tiling;
  if (threadIdx.x == 0) *schedule.claimed = 0;
  if (tiling.sequences == nullptr) return;
  if (threadIdx.x == 0) tiling.tiles_before[0] = 0;
  int64_t before = 0;
  for (int first = 0; first < a.batch; first += kThreads) {
    const int b = first + static_cast<int>(threadIdx.x);
    Sequence sequence = b < a.batch ? read_sequence(a, b) : Sequence{};
    if (sequence.q_len < least_queries) sequence = {};
    if (a.pages || a.parents) check_sequences<kThreads>(a, first, sequence);
    int64_t total = 0;
    const int64_t through =
        before + block_prefix_sum<kThreads, int64_t>(ceil_div(sequence.q_len, tiling.rows), total);
    before += total;
    if (b >= a.batch) continue;
    tiling.sequences[b] = sequence;
    // Only offsets that have raised a fault can exceed the bound.
    tiling.tiles_before[b + 1] = static_cast<int>(lesser(through, tiling.most_per_head(a)));
  }
}

}  // namespace

SchedulePlan::SchedulePlan(const Attention& a, int tile_rows, int most_blocks, int block_keys)
    : block_keys_(block_keys) {
  schedule_.tiling.rows = tile_rows;
  const int64_t per_head = schedule_.tiling.most_per_head(a);
  FA_REQUIRE(per_head <= kMaxTiles / a.q_heads,
             "q has %" PRId64
             " tiles of %d queries in each of %d heads; expected 2^30 in all at most",
             per_head, tile_rows, a.q_heads);
  const auto tiles = static_cast<int>(per_head * a.q_heads);
  // Two static rounds even a slope out, and spare a short call the launch that resets the counter.
  const int static_rounds = a.has_tile_map() ? 1 : a.is_banded() ? 2 : kMaxTiles;
  schedule_.blocks = lesser(tiles, most_blocks);
  if (a.has_tile_map() && block_keys > 0) {
    schedule_.map = size_forward_map(a, block_keys);
    map_bytes_ = sizeof(uint32_t) * schedule_.map.word_count(static_cast<int>(per_head));
  }
  const bool checks_sequences = a.has_lengths() || a.parents;
  sequences_ = checks_sequences ? a.batch : 0;
  // Round-robin would give every sequence's short last tile to the same few blocks.
  const bool ends_short = a.q_tokens > tile_rows && a.q_tokens % tile_rows != 0;
  dynamic_ = checks_sequences || (tiles > int64_t{static_rounds} * most_blocks) ||
             (ends_short && tiles / 4 > most_blocks);
  schedule_.tiling.section_tiles = !may_slope(a) ? 1 : dynamic_ ? most_blocks : tiles;
  const int64_t tile_bytes = int64_t{tile_rows} * (a.head_size + a.value_size) * bytes_of(a.k.type);
  schedule_.tiling.cached_tiles =
      static_cast<int>(lesser(kSectionBytes / tile_bytes * a.group(), kMaxTiles));
  const auto per_head_only = [](const Rows& t) {
    return t.batch_stride == 0 && t.head_stride != 0;
  };
  schedule_.tiling.heads_outer = per_head_only(a.bias) || per_head_only(a.mask);
}

uint64_t SchedulePlan::workspace_bytes() const {
  return map_bytes_ +
         (dynamic_ ? 2 * sizeof(int) + sequences_ * (sizeof(int) + sizeof(Sequence)) : 0);
}

Schedule SchedulePlan::start(const Queue& queue, const Attention& a, void* workspace,
                             int least_queries) const {
  Schedule schedule = schedule_;
  Tiling& tiling = schedule.tiling;
  if (dynamic_) {
    schedule.claimed = static_cast<int*>(workspace) + map_bytes_ / sizeof(int);
    if (sequences_ > 0) {
      tiling.tiles_before = schedule.claimed + 1;
      tiling.sequences = reinterpret_cast<Sequence*>(tiling.tiles_before + sequences_ + 1);
    }
    if (sequences_ > 2 * kFewThreads) {
      launch<schedule_kernel<kManyThreads>>(queue, {1, kManyThreads}, a, schedule, least_queries);
    } else {
      launch<schedule_kernel<kFewThreads>>(queue, {1, kFewThreads}, a, schedule, least_queries);
    }
  }
  if (map_bytes_ > 0) {
    schedule.map.words = static_cast<uint32_t*>(workspace);
    const Pieces tiles{tiling.rows, ceil_div(a.q_tokens, tiling.rows),
                       a.has_query_lengths() ? tiling.tiles_before : nullptr,
                       static_cast<int>(tiling.most_per_head(a))};
    map_queries(queue, a, tiling.sequences, tiles, block_keys_, schedule.map);
  }
  return schedule;
}

}  // namespace flashattn::gpu
