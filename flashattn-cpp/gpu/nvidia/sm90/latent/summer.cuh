// The two warpgroups that do P V, each for half of the channels. They are the producers too, since
// they are the last to use each stage.
#pragma once

#include "gpu/nvidia/sm90/latent/loader.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class Summer {
 public:
  FA_DEVICE Summer(const LatentParams& params, LatentShared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), loader_(params.a, shared) {}

  FA_DEVICE void run() {
#pragma unroll 1
    for (int item = 0; item < kStages; ++item) {
      loader_.prepare();
      loader_.start(item);
    }
    loader_.template finish<2>(0);
    loader_.template finish<1>(1);
    for (uint32_t n = 0;; ++n) {
      const LatentJob& job = shared_.await_job(n);
      const int steps = uniform(job.steps);
      if (steps == 0) return;
      await_scorer();  // which has taken the queries
      loader_.template finish<0>(item_ + kStages - 1);
      loader_.prepare();
      loader_.start(item_++ + kStages);
      sum(job, steps, n);
    }
  }

 private:
  static constexpr int kStages = LatentShared::kStages;
  static constexpr int kChannels = kLatentChannels / 2;

  FA_DEVICE int first_channel() const { return warp_ / 4 * kChannels; }

  FA_DEVICE void await_scorer() { shared_.ring.acquire(item_ + kStages); }

  FA_DEVICE void sum(const LatentJob& job, int steps, uint32_t n) {
    Fragment<kChannels> out{};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_scorer();
      const Rescale rescale = shared_.before_step[shared_.ring.stage(item_)][quad_index()];
      if (rescale.is_needed()) {
        __syncwarp();
        rescale.apply(out);
      }
      wgmma::start<Config::kType>(out, wgmma::rows_of(shared_.weights(item_)),
                                  wgmma::columns_of(shared_.tile(item_), first_channel()), true);
      loader_.template finish<0>(item_ + kStages - 1);
      loader_.prepare();
      wgmma::finish<0>(out);
      cutlass::arch::NamedBarrier::sync(LatentShared::kSummerWarps * kLanes, 1U);
      loader_.start(item_++ + kStages);
    }
    store_slab(params_, job, warp_ % 4 * kWarpRows, first_channel(), out,
               shared_.after_job[n % 2][quad_index()], Config::kType);
  }

  const LatentParams& params_;
  LatentShared& shared_;
  const int warp_;
  LatentLoader<Config> loader_;
  uint32_t item_ = 0;
};

}  // namespace flashattn::gpu::nvidia::sm90
