// Streams a job's keys through the cp.async pipeline.
#pragma once

#include "gpu/nvidia/latent/config.h"
#include "gpu/nvidia/latent/row_finder.cuh"
#include "gpu/nvidia/mma.cuh"

namespace flashattn::gpu::nvidia {

// A step's rows as the cache has them.
template <class Config>
struct LatentStage {
  cute::uint128_t rows[Config::kStepKeys][Config::kPitch];

  // As SwizzledTile::read, of kChunks different chunks.
  template <bool kTransposed, int kChunks = 2>
  FA_DEVICE void read(unsigned lane, int first_row, int chunk, uint32_t (&x)[2][2]) const {
    read_matrices<kTransposed>(rows[first_row + lane % 16][chunk + lane / 16 % kChunks], x);
  }
};

template <class Config>
struct LatentShared {
  LatentStage<Config> stages[Config::kStages];
  // Each warp's products over its own channels, as its lanes hold them.
  float4 products[Config::kWarps][Config::kSlabs][Config::kStepKeys / 8][kLanes];
  // The warps' rotary channels of Q, for which no registers are left.
  uint4 rotary_queries[Config::kWarps][Config::kSlabs][kLanes];
  bool missing[Config::kStages][Config::kStepKeys];
  LatentJob job;
  JobSearch search;
};

// A row that is not found arrives as zeros.
template <class Config>
class LatentLoader {
 public:
  FA_DEVICE LatentLoader(const Attention& a, LatentShared<Config>& shared)
      : a_(a), shared_(shared) {
    finder_.begin(a, shared.job);
  }

  // Starts a step's copies as one cp.async group, which is empty past the job's end.
  FA_DEVICE void load(int step, int steps, int stage) {
    if (step < steps) {
      finder_.enter(a_, shared_.job, step);
#pragma unroll
      for (int j = 0; j < Finder::kOwnRows; ++j) copy_row(finder_.row(step, j), stage, j);
    }
    commit_copies();
  }

 private:
  static constexpr int kThreads = Config::kWarps * kLanes;
  static constexpr int kRowLanes = greater(kThreads / Config::kStepKeys, 8);
  using Finder = RowFinder<Config::kCache, Config::kStepKeys, kThreads, kRowLanes>;
  using Row = LatentRow<Config::kCache>;

  FA_DEVICE void copy_row(FoundRow source, int stage, int j) const {
    const unsigned row = Finder::own_row(threadIdx.x, j);
    const unsigned first = threadIdx.x % kRowLanes;
    if (first == 0) shared_.missing[stage][row] = source.missing();
    const uint32_t target =
        stream_target(&shared_.stages[stage].rows[row][first], threadIdx.x % kLanes);
#pragma unroll
    for (int c = 0; c < Row::kChunks; c += kRowLanes) {
      if (c < Row::kLatentChunks || (first + c < Row::kChunks && a_.head_size > kLatentChannels)) {
        stream_async(target + 16 * c, source.chunks() + first + c, !source.missing());
      }
    }
  }

  const Attention& a_;
  LatentShared<Config>& shared_;
  Finder finder_;
};

}  // namespace flashattn::gpu::nvidia
