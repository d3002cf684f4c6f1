// The softmax warps. Each computes all of it, and writes P for its own groups of channels.
#pragma once

#include "gpu/nvidia/latent/quantised.cuh"
#include "gpu/nvidia/sm90/latent/narrow/shared.cuh"

namespace flashattn::gpu::nvidia::sm90::narrow {

template <Type kCache>
class Weigher {
 public:
  FA_DEVICE Weigher(const LatentParams& params, Shared<kCache>& shared, const LatentJob& job)
      : params_(params), a_(params.a), shared_(shared), job_(job) {}

  FA_DEVICE void run(uint32_t first, int steps) {
    const float factor = kScaled ? a_.scale : a_.scale * cache_scale(a_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t item = first + step;
      Stage& stage = shared_.stage(item);
      Notes& notes = shared_.notes_of(item);
      shared_.weight_ring.await(item);
      Scores scores = read(stage.products);
      const uint32_t hidden = SlabSoftmax::find_hidden(job_, 0, step, notes.missing);
      const Rescale rescale = softmax_.weigh(a_, hidden, factor, scores);
      sync();
#pragma unroll
      for (int own = 0; own < kOwnGroups; ++own) {
        Scores weights = scores;
        const float shrinkage = kScaled ? take_in_scales(stage, own, weights) : 1;
        write(stage.weights[group(own)], weights);
        notes.before[group(own)].of_quad[row(0)] = times(rescale, shrinkage);
      }
      if (step == steps - 1) finish(notes);
      fence_async_proxy();
      shared_.weight_ring.release(item);
    }
  }

 private:
  using Stage = typename Shared<kCache>::Stage;
  using Notes = typename Shared<kCache>::Notes;
  using Scores = Fragment<kLatentKeys>;
  static constexpr bool kScaled = Shared<kCache>::kScaled;
  static constexpr int kWeighers = Shared<kCache>::kWeighers;
  static constexpr int kOwnGroups = Shared<kCache>::kGroups / kWeighers;

  FA_DEVICE static unsigned lane() { return threadIdx.x % kLanes; }
  FA_DEVICE static unsigned row(int r) { return lane() / 4 + 8 * r; }

  // A lane has two places in each run. One place of all runs is 8 adjacent columns.
  FA_DEVICE static unsigned place(int side) { return lane() % 4 * 2 + side; }

  FA_DEVICE static int group(int own) {
    return threadIdx.x / kLanes % kWeighers * kOwnGroups + own;
  }

  FA_DEVICE static Scores read(Products& products) {
    Scores scores;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int r = n / 2;
      const int side = n % 2;
      const float* columns = &products.at(row(r), 8 * place(side));
#pragma unroll
      for (int run = 0; run < 8; ++run) scores.at(r, 2 * run + side) = columns[run];
    }
    return scores;
  }

  FA_DEVICE static void write(SharedTile<kRows, kLatentKeys>& tile, Scores weights) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int r = n / 2;
      const int side = n % 2;
      const auto pair = [&](int run) {
        return pack<Type::kFp16>(weights.at(r, 2 * run + side), weights.at(r, 2 * run + 2 + side));
      };
      reinterpret_cast<uint4&>(tile.at(row(r), place(side))) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // P overwrites S, so all weighers must have read S first.
  FA_DEVICE static void sync() {
    if constexpr (kWeighers > 1) cutlass::arch::NamedBarrier::sync(kWeighers * kLanes, 1U);
    __syncwarp();
  }

  // Folds V's scales into the weights. Returns the factor for the group's output.
  FA_DEVICE float take_in_scales(Stage& stage, int own, Scores& weights) {
    const auto scale = [&](unsigned key) { return stage.scales(key)[group(own)]; };
    const float shrinkage =
        units_[own].admit(fmaxf(fabsf(scale(lane())), fabsf(scale(lane() + kLanes))));
    const float inverse = __fdividef(1.0F, units_[own].value);
#pragma unroll
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const float factor = scale(i / 2 * kRunKeys + place(i % 2)) * inverse;
      weights.at(0, i) *= factor;
      weights.at(1, i) *= factor;
    }
    return shrinkage;
  }

  FA_DEVICE void finish(Notes& notes) const {
    const Rescale scale = softmax_.finish(params_, job_, 0, group(0) == 0);
#pragma unroll
    for (int own = 0; own < kOwnGroups; ++own) {
      notes.after[group(own)].of_quad[row(0)] = times(scale, kScaled ? units_[own].value : 1);
    }
  }

  const LatentParams& params_;
  const Attention& a_;
  Shared<kCache>& shared_;
  const LatentJob& job_;
  SlabSoftmax softmax_;
  WeightUnit units_[kOwnGroups];
};

}  // namespace flashattn::gpu::nvidia::sm90::narrow
