// What both kernels of a round share: the claiming of jobs, and a pipeline of matrix products.
#pragma once

#include "gpu/nvidia/tile.cuh"
#include "gpu/nvidia/vendor/launch.cuh"
#include "gpu/nvidia/wide/backward/backward.h"

namespace flashattn::gpu::nvidia {

inline constexpr int kStageDepth = 64;  // the terms of each sum that a stage holds

// An operand's part of a stage, which is summed over its columns or over its rows.
template <Over kOver>
using StageTile = std::conditional_t<kOver == Over::kColumns, Tile<kWideSide, kStageDepth>,
                                     Tile<kStageDepth, kWideSide>>;

// Where such a part lies in memory, and how much of it exists.
struct StageSource {
  const uint16_t* first;
  int64_t row_stride;
  int rows;
  int columns;
};

struct StageSources {
  StageSource left;
  StageSource right;
};

struct ProductStages {
  static constexpr int kCount = 3;

  StageTile<Over::kColumns> tiles[kCount][2];
};

// Products of kWideSide x kWideSide. Each warp sums kSlabs slabs of 64 columns. next() gives the
// sources of each step in turn, and of nothing after the last.
template <Type kType, int kSlabs, Over kLeft, Over kRight, class Next>
class ProductPipeline {
 public:
  static constexpr int kColumns = 64;
  static constexpr int kThreads =
      kWideSide / (kSlabs * kWarpRows) * (kWideSide / kColumns) * kLanes;
  using Sums = Fragment<kColumns>[kSlabs];

  FA_DEVICE ProductPipeline(ProductStages& stages, int steps, const Next& next)
      : stages_(stages), next_(next), unloaded_(steps) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage);
  }

  // Where the warp's sums begin.
  FA_DEVICE static int row() {
    return static_cast<int>(threadIdx.x / kLanes / 2) * kSlabs * kWarpRows;
  }
  FA_DEVICE static int column() { return static_cast<int>(threadIdx.x / kLanes % 2) * kColumns; }

  // Adds the next steps' products.
  FA_DEVICE void add(Sums& sums, int steps) {
    const int lane = static_cast<int>(threadIdx.x % kLanes);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      load(stage_ == 0 ? kStages - 1 : stage_ - 1);
      multiply<kType, kStageDepth>(sums, left<kLeft>(tile<kLeft>(stage_, 0), lane, row()),
                                   right<kRight>(tile<kRight>(stage_, 1), lane, column()));
      stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    }
  }

 private:
  static constexpr int kStages = ProductStages::kCount;

  template <Over kOver>
  FA_DEVICE StageTile<kOver>& tile(int stage, int side) const {
    return reinterpret_cast<StageTile<kOver>&>(stages_.tiles[stage][side]);
  }

  FA_DEVICE void load(int stage) {
    const auto fill = [](auto& target, const StageSource& from) {
      loader_of<kThreads>(target, threadIdx.x, from.columns)
          .load(from.first, from.row_stride, from.rows);
    };
    if (unloaded_-- > 0) {
      const StageSources sources = next_();
      fill(tile<kLeft>(stage, 0), sources.left);
      fill(tile<kRight>(stage, 1), sources.right);
    }
    commit_copies();
  }

  ProductStages& stages_;
  Next next_;
  int unloaded_;
  int stage_ = 0;
};

// Whether any sequence has a tile in the round. The host knows only a bound on ragged lengths.
FA_DEVICE bool has_tiles(const WideRound& round) {
  const Pieces& tiles = round.work.tiling.tiles;
  if (tiles.before == nullptr || round.tiles.begin == 0) return true;
  bool found = false;
#pragma unroll 1
  for (auto b = static_cast<int>(threadIdx.x); b < round.work.call.a.batch;
       b += static_cast<int>(blockDim.x))
    found |= tiles.first(b + 1) - tiles.first(b) > round.tiles.begin;
  return any_thread(found);
}

// The tile scheduler of a round's kernel number kOwn. One thread calls describe(position, job) for
// each position that it claims, until that returns true; the block then calls run(). The thread
// looks for the next job while the others finish the last.
template <int kOwn, class Job, class Describe, class Run>
FA_DEVICE void for_each_job(const WideRound& round, int positions, Job (&jobs)[2],
                            const Describe& describe, const Run& run) {
  if (blockIdx.x == 0 && threadIdx.x == 0) round.work.claimed[1 - kOwn] = 0;
  if (!has_tiles(round)) return;
  for (int n = 0, position = static_cast<int>(blockIdx.x);; n ^= 1) {
    if (threadIdx.x == 0) {
      const auto claim = [&] {
        position = static_cast<int>(gridDim.x) + atomicAdd(round.work.claimed + kOwn, 1);
      };
      while (position < positions && !describe(position, jobs[n])) claim();
      jobs[n].exists = position < positions;
      if (position < positions) claim();
    }
    __syncthreads();
    if (!jobs[n].exists) return;
    run(jobs[n]);
  }
}

}  // namespace flashattn::gpu::nvidia
