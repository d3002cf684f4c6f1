// Writes block lists. A warp marks its rows' picks in a bitset, and reads their union off in order.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/selection/work.h"

namespace flashattn::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWords = 256;
constexpr int kWindow = 32 * kWords;  // the blocks that the set covers at a time

// Marks those picks that lie in the window. The picks of a query's heads lie side by side.
FA_DEVICE void mark(const SelectWork& work, const int* picks, int queries, Range window,
                    uint32_t* words) {
  const int lane = lane_index();
  const int per_query = work.a.kept.heads * work.best_blocks;
  const int teams = greater(kLanes / per_query, 1);
  const int team_size = kLanes / teams;
  for (int i = lane; i < ceil_div(window.size(), 32); i += kLanes) words[i] = 0;
  sync_warp();
#pragma unroll 1
  for (int i = lane % team_size; i < per_query && lane < teams * team_size; i += team_size) {
#pragma unroll 4
    for (int query = lane / team_size; query < queries; query += teams) {
      const int block = picks[int64_t{query} * work.a.q_heads * work.best_blocks + i];
      if (!window.contains(block)) continue;
      atomicOr(&words[(block - window.begin) / 32], 1U << (block - window.begin) % 32);
    }
  }
  sync_warp();
}

// Appends the marked blocks to a list of `count` entries, and returns its new count.
FA_DEVICE int append_marked(const uint32_t* words, Range window, const ListWriter& list,
                            int count) {
  for (int first = 0; 32 * first < window.size(); first += kLanes) {
    const int i = first + lane_index();
    uint32_t word = 32 * i < window.size() ? words[i] : 0;
    const int through = count + prefix_sum(count_ones(word));
    count = shuffle(through, kLanes - 1);
    for (; word != 0; word &= word - 1) {
      list.put(through - count_ones(word), window.begin + 32 * i + lowest_one(word));
    }
  }
  sync_warp();
  return count;
}

// The grid checks every sequence's lengths, since packed lists may give a bad one no row.
FA_DEVICE void check_sequences(const Attention& a) {
  const int64_t threads = int64_t{gridDim.x} * kWarps * kLanes;
  for (int64_t b = int64_t{blockIdx.x} * kWarps * kLanes + threadIdx.x; b < a.batch; b += threads) {
    read_sequence(a, static_cast<int>(b));
  }
}

__global__ void __launch_bounds__(kWarps* kLanes)
    unite_kernel(const __grid_constant__ SelectWork work, int rows, int list_heads) {
  __shared__ uint32_t sets[kWarps][kWords];
  const Attention& a = work.a;
  const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
  const int list_head = static_cast<int>(index % list_heads);
  const int line = static_cast<int>(index / list_heads / rows);
  await_predecessor();
  if (a.kept.starts) check_sequences(a);
  if (line >= work.lines()) return;
  const auto [b, row] =
      work.locate(line, static_cast<int>(index / list_heads % rows), a.kept.queries);
  const Sequence s = read_sequence(a, b);
  const int64_t first = int64_t{row} * a.kept.queries;
  const Range queries{static_cast<int>(clamped<int64_t>(first, 0, s.q_len)),
                      static_cast<int>(clamped<int64_t>(first + a.kept.queries, 0, s.q_len))};
  if (work.tiles_write_lists && s.q_len > work.few_queries &&
      (!a.kept.starts || queries.size() > 0)) {
    return;
  }

  const FixedBlocks fixed(work, s, work.own_block(s, queries.begin),
                          queries.size() > 0 ? work.own_block(s, queries.end - 1) : -1);
  const ListWriter list(a.kept, b, row, list_head);
  int count = fixed.first_end;
  for (int begin = fixed.first_end; begin < fixed.newest.begin && work.best_blocks > 0;
       begin += kWindow) {
    const Range window{begin, lesser(begin + kWindow, fixed.newest.begin)};
    uint32_t* words = sets[warp_index()];
    mark(work, work.picks_of(b, s, queries.begin, list_head * a.kept.heads), queries.size(), window,
         words);
    count = append_marked(words, window, list, count);
  }
  list.finish(count, fixed, lane_index(), kLanes);
}

}  // namespace

void unite(const Queue& queue, const SelectWork& work) {
  const KeptBlocks& kept = work.a.kept;
  const int rows = work.tiles_write_lists && !kept.starts ? lesser(work.few_queries, kept.row_count)
                                                          : work.list_runs();
  const int list_heads = work.a.q_heads / kept.heads;
  const int blocks = blocks_for(int64_t{work.lines()} * rows * list_heads, kWarps);
  if (blocks > 0) launch<unite_kernel>(queue, {blocks, kWarps * kLanes}, work, rows, list_heads);
}

}  // namespace flashattn::gpu
