// A job's queries, as the left operand of the scorer's products.
//
// wgmma takes no operand from the first 24 registers, so the scorer's 184 hold the scores and 31
// slices of 16 channels. The rotary slices stay in shared memory. The last two latent slices use
// the same registers: whichever is there goes first, and is then swapped with the other.
#pragma once

#include "gpu/nvidia/sm90/latent/shared.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <Type kType>
class LatentQueries {
 public:
  FA_DEVICE LatentQueries(LatentShared& shared, uint32_t item, int first_row) : shared_(shared) {
    PackedFragment<kRotaryChannels> rotary;
    shared.rotary(item).read(first_row, rotary);
    shared.rotary_queries.write(first_row, 0, rotary);
    publish_shared_accesses();
    PackedFragment<kLatentChannels> all;
    shared.latent(item).read(first_row, all);
#pragma unroll
    for (int i = 0; i < 4 * kFixed; ++i) fixed_.x[i] = all.x[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      swapped_.x[i] = all.x[4 * kFixed + i];
      waiting_[i] = all.x[4 * kFixed + 4 + i];
    }
  }

  // Starts the products with the keys of a job's step.
  FA_DEVICE void start(Fragment<kLatentKeys>& scores, uint32_t item, int step) {
    const auto keys = wgmma::rows_of(shared_.latent(item));
    wgmma::start<kType>(scores, swapped_, wgmma::steps_of<1>(keys, kFixed + (step & 1)));
    wgmma::start<kType>(scores, wgmma::rows_of(shared_.rotary_queries),
                        wgmma::rows_of(shared_.rotary(item)), true);
    wgmma::finish<1>(swapped_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // In place, or the compiler would look for more registers.
      asm volatile("xor.b32 %0, %0, %1; xor.b32 %1, %0, %1; xor.b32 %0, %0, %1;"
                   : "+r"(swapped_.x[i]), "+r"(waiting_[i]));
    }
    wgmma::start<kType>(scores, swapped_, wgmma::steps_of<1>(keys, kFixed + 1 - (step & 1)), true);
    wgmma::start<kType>(scores, fixed_, wgmma::steps_of<kFixed>(keys, 0), true);
  }

 private:
  static constexpr int kFixed = kLatentChannels / wgmma::kDepth - 2;

  LatentShared& shared_;
  PackedFragment<kFixed * wgmma::kDepth> fixed_;
  PackedFragment<wgmma::kDepth> swapped_;
  uint32_t waiting_[4];
};

}  // namespace flashattn::gpu::nvidia::sm90
