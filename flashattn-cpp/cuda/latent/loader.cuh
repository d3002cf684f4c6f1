// Streams a job's keys through a block's ring of buffers.
#pragma once

#include "cuda/latent/latent.h"
#include "cuda/mma.cuh"
#include "gpu/latent/job.cuh"

namespace flashattn::cuda {

// A step's rows as the cache has them.
template <class Config>
struct LatentStage {
  cute::uint128_t rows[Config::kStepKeys][Config::kPitch];

  // As SwizzledTile::read. With a `spacing` of 0 both chunks are the same.
  template <bool kTransposed>
  FA_DEVICE void read(int lane, int first_row, int chunk, uint32_t (&x)[2][2], int spacing = 1) {
    read_matrices<kTransposed>(rows[first_row + lane % 16U][chunk + lane / 16U * spacing], x);
  }
};

template <class Config>
struct LatentShared {
  LatentStage<Config> stages[Config::kStages];
  // Each warp's products over its own channels, as its lanes hold them.
  float4 products[Config::kWarps][Config::kBands][Config::kStepKeys / 8][kLanes];
  uint8_t states[Config::kStages][Config::kStepKeys];  // each a ListedKey::State
  LatentJob job;
  JobSearch search;
};

// Some neighbouring lanes copy each row, and look it up a step ahead. A row that is not found
// arrives as zeros.
template <class Config>
class LatentLoader {
 public:
  FA_DEVICE LatentLoader(const Attention& a, LatentShared<Config>& shared)
      : a_(a), shared_(shared), key_(shared.job.keys.begin) {
    look_up();
  }

  // Starts the next step's copies as one group.
  FA_DEVICE void load(int stage) {
    if (key_ == shared_.job.keys.begin || key_ < shared_.job.keys.end) {
#pragma unroll
      for (int j = 0; j < kOwnRows; ++j) copy_row(stage, j);
      key_ += Config::kStepKeys;
      look_up();
    }
    commit_copies();
  }

 private:
  using Row = LatentRow<Config::kCache>;
  static constexpr int kThreads = Config::kWarps * kLanes;
  static constexpr int kRowLanes = greater(kThreads / Config::kStepKeys, 8);
  static constexpr int kOwnRows = Config::kStepKeys * kRowLanes / kThreads;

  FA_DEVICE static int own_row(int j) { return (thread_index() + j * kThreads) / kRowLanes; }

  FA_DEVICE void look_up() {
#pragma unroll
    for (int j = 0; j < kOwnRows; ++j) lookups_[j].start(a_, shared_.job, key_ + own_row(j));
  }

  FA_DEVICE void copy_row(int stage, int j) const {
    const int row = own_row(j);
    const int first = thread_index() % kRowLanes;
    const auto source = lookups_[j].template finish<Config::kCache>(a_, shared_.job, key_ + row);
    const int chunks = source.state != ListedKey::kFound ? 0
                       : a_.head_size > kLatentChannels  ? Row::kChunks
                                                         : Row::kLatentChunks;
    if (first == 0) shared_.states[stage][row] = source.state;
    const uint32_t target = stream_target(&shared_.stages[stage].rows[row][first], lane_index());
#pragma unroll
    for (int c = 0; c < Row::kChunks; c += kRowLanes) {
      const bool exists = c < Row::kLatentChunks ? chunks > 0 : chunks > Row::kLatentChunks;
      if (c + kRowLanes <= Row::kChunks || first + c < Row::kChunks) {
        stream_async(target + 16 * c, source.chunks + first + c, exists);
      }
    }
  }

  const Attention& a_;
  LatentShared<Config>& shared_;
  int key_;
  KeyLookup lookups_[kOwnRows];
};

}  // namespace flashattn::cuda
