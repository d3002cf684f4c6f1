#include <cinttypes>

#include "cuda/launch.cuh"
#include "cuda/schedule.h"
#include "cuda/warp.cuh"

namespace flashattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxTiles = int64_t{1} << 30;
// Enough long and short tiles in a section for the blocks to finish together.
constexpr int kSectionTilesPerBlock = 3;

// Returns the sum of x over the threads up to this one, and sets `total` to that over all.
FA_DEVICE int64_t running_sum(int64_t x, int64_t& total) {
  __shared__ int64_t warp_sums[kThreads / kLanes];
  for (int step = 1; step < kLanes; step *= 2) {
    const int64_t below = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += below;
  }
  const int warp = warp_index();
  __syncthreads();
  if (lane_index() == kLanes - 1) warp_sums[warp] = x;
  __syncthreads();
  total = 0;
  for (int w = 0; w < kThreads / kLanes; ++w) {
    if (w == warp) x += total;
    total += warp_sums[w];
  }
  return x;
}

__global__ void __launch_bounds__(kThreads)
    schedule_kernel(const __grid_constant__ Attention a, const Schedule schedule) {
  await_predecessor();
  const Tiling& tiling = schedule.tiling;
  if (threadIdx.x == 0) *schedule.claimed = 0;
  if (tiling.sequences == nullptr) return;
  if (threadIdx.x == 0) tiling.tiles_before[0] = 0;
  int64_t before = 0;
  for (int first = 0; first < a.batch; first += kThreads) {
    const int b = first + static_cast<int>(threadIdx.x);
    const Sequence sequence = b < a.batch ? read_sequence(a, b) : Sequence{};
    int64_t total = 0;
    const int64_t through = before + running_sum(ceil_div(sequence.q_len, tiling.rows), total);
    before += total;
    if (b >= a.batch) continue;
    tiling.sequences[b] = sequence;
    // Only offsets that have raised a fault can exceed the bound.
    tiling.tiles_before[b + 1] = static_cast<int>(lesser(through, tiling.most_per_head(a)));
  }
}

}  // namespace

SchedulePlan::SchedulePlan(const Attention& a, int tile_rows, int most_blocks) {
  schedule_.tiling.rows = tile_rows;
  const int64_t per_head = schedule_.tiling.most_per_head(a);
  FA_REQUIRE(per_head <= kMaxTiles / a.q_heads,
             "q has %" PRId64
             " tiles of %d queries in each of %d heads; expected 2^30 in all at most",
             per_head, tile_rows, a.q_heads);
  const auto tiles = static_cast<int>(per_head * a.q_heads);
  const bool costs_differ = a.window_left < kUnbounded || a.window_right < kUnbounded;
  schedule_.blocks = lesser(tiles, most_blocks);
  sequences_ = a.has_lengths() ? a.batch : 0;
  dynamic_ = a.has_lengths() || (costs_differ && tiles > most_blocks);
  schedule_.tiling.section_tiles = costs_differ ? kSectionTilesPerBlock * most_blocks : 1;
}

uint64_t SchedulePlan::workspace_bytes() const {
  return dynamic_ ? 2 * sizeof(int) + sequences_ * (sizeof(int) + sizeof(Sequence)) : 0;
}

Schedule SchedulePlan::start(const Queue& queue, const Attention& a, Workspace workspace) const {
  Schedule schedule = schedule_;
  if (!dynamic_) return schedule;
  require_workspace(workspace, workspace_bytes());
  schedule.claimed = static_cast<int*>(workspace.data);
  if (sequences_ > 0) {
    schedule.tiling.tiles_before = schedule.claimed + 1;
    schedule.tiling.sequences =
        reinterpret_cast<Sequence*>(schedule.tiling.tiles_before + sequences_ + 1);
  }
  launch<schedule_kernel>(queue, {1, kThreads}, a, schedule);
  return schedule;
}

}  // namespace flashattn::cuda
