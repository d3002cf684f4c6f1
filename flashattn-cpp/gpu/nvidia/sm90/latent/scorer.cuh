// The warpgroup that keeps Q in registers, and does Q K^T and the softmax.
#pragma once

#include "gpu/nvidia/sm90/latent/queries.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class Scorer {
 public:
  FA_DEVICE Scorer(const LatentParams& params, LatentShared& shared, int warp)
      : params_(params), a_(params.a), shared_(shared), first_row_(warp * kWarpRows) {}

  FA_DEVICE void run() {
    if (first_row_ == 0) shared_.search.start(params_);
    for (uint32_t n = 0, published = 0;; ++n) {
#pragma unroll 1
      for (; first_row_ == 0 && published <= n + LatentShared::kJobsAhead; ++published) {
        shared_.search.next(params_, shared_.job(published));
        arrive_once(shared_.published[published % LatentShared::kJobs]);
      }
      const LatentJob& job = shared_.await_job(n);
      const int steps = uniform(job.steps);
      if (steps == 0) return;
      score(job, steps, n);
    }
  }

 private:
  FA_DEVICE static void sync() {
    cutlass::arch::NamedBarrier::sync(LatentShared::kScorerWarps * kLanes, 0U);
  }

  FA_DEVICE void score(const LatentJob& job, int steps, uint32_t n) {
    auto& ring = shared_.ring;
    ring.await(item_);
    LatentQueries<Config::kType> queries(shared_, item_, first_row_);
    sync();
    ring.release(item_++);
    const float factor = Config::kCache == Type::kE4m3 ? a_.scale * cache_scale(a_) : a_.scale;
    SlabSoftmax softmax;

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++item_) {
      Fragment<kLatentKeys> scores;
      ring.await(item_);
      fence_async_proxy();  // for wgmma to see these keys, and the last step's weights
      const uint32_t hidden =
          SlabSoftmax::find_hidden(job, first_row_, step, shared_.missing[ring.stage(item_)]);
      queries.start(scores, item_, step);
      // Released only now, so that the previous step's P V overlaps this softmax.
      if (step > 0) {
        ring.release(item_ - 1);
      }
      wgmma::finish<0>(scores);
      shared_.before_step[ring.stage(item_)][quad_index()] =
          softmax.weigh(a_, hidden, factor, scores);
      PackedFragment<kLatentKeys> weights;
      scores.round_into<Config::kType>(weights);
      sync();  // until then, other warps may read the rotary channels
      shared_.weights(item_).write(first_row_, 0, weights);
    }
    shared_.after_job[n % 2][quad_index()] = softmax.finish(params_, job, first_row_, true);
    fence_async_proxy();
    ring.release(item_ - 1);
  }

  const LatentParams& params_;
  const Attention& a_;
  LatentShared& shared_;
  const int first_row_;
  uint32_t item_ = 0;
};

}  // namespace flashattn::gpu::nvidia::sm90
