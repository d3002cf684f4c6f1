// Loads the ring's items. Their addresses are computed while the tensor cores are busy.
#pragma once

#include "gpu/nvidia/sm90/latent/rows.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class LatentLoader {
 public:
  FA_DEVICE LatentLoader(const Attention& a, LatentShared& shared) : a_(a), shared_(shared) {
    open_job();
  }

  // Finds the rows of the next item.
  FA_DEVICE void prepare() {
    if (step_ == steps_ && steps_ > 0) {
      ++job_;
      open_job();
    }
    kinds_ = kinds_ << 2 | (step_ >= 0 ? kKeys : steps_ > 0 ? kQueries : kNothing);
    if (step_ >= 0) {
      finder_.enter(a_, shared_.job(job_), step_);
      rows_[0] = finder_.row(step_, 0);
      rows_[1] = finder_.row(step_, 1);
    }
    step_ += steps_ > 0;
  }

  // Starts the prepared item's copies. If no widening follows, they go straight to the scorer.
  FA_DEVICE void start(uint32_t item) {
    const OwnRows<Config> own(shared_.tile(item));
    const bool has_rotary = a_.head_size > kLatentChannels;
    if (kind(0) == kKeys) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint4* const chunks = rows_[j].chunks();
        const bool exists = !rows_[j].missing();
        if constexpr (kWidens) {
          own.copy_codes(j, chunks, exists, has_rotary);
        } else {
          own.copy_numbers(j, chunks, chunks + kLatentChannels / 8, exists, has_rotary);
        }
        shared_.missing[shared_.ring.stage(item)][own.row(j)] = !exists;
      }
    } else if (kind(0) == kQueries) {
      const TileRows& rows = shared_.job(job_).rows;
#pragma unroll 1
      for (int j = 0; j < 2; ++j) {
        const int row = lesser<int>(own.row(j), rows.count - 1);
        const auto first = [&](const Rows& t) {
          return reinterpret_cast<const uint4*>(
              t.row<uint16_t>(rows.batch, rows.token(row), rows.head(row)));
        };
        own.copy_numbers(j, first(a_.q), first(a_.q_rotary), true, has_rotary);
      }
    }
    if constexpr (kWidens) {
      commit_copies();
    } else {
      count_copies(shared_.ring.barrier(item));
      arrive_once(shared_.ring.barrier(item));
    }
  }

  // Widens an item and hands it to the scorer. `kLater` more have been prepared and started since.
  template <int kLater>
  FA_DEVICE void finish(uint32_t item) {
    if constexpr (kWidens) {
      await_copies<kLater>();
      __syncwarp();
      if (kind(kLater) == kKeys) OwnRows<Config>(shared_.tile(item)).widen();
      arrive_once(shared_.ring.barrier(item));
    }
  }

 private:
  static constexpr Type kCache = Config::kCache;
  static constexpr bool kWidens = is_quantised(kCache);
  enum Kind : uint32_t { kNothing, kQueries, kKeys };

  FA_DEVICE uint32_t kind(int age) const { return kinds_ >> 2 * age & 3; }

  FA_DEVICE void open_job() {
    const LatentJob& job = shared_.await_job(job_);
    steps_ = uniform(job.steps);
    step_ = -1;
    finder_.begin(a_, job);
  }

  const Attention& a_;
  LatentShared& shared_;
  // The next item to prepare is a step of this job, or with -1 its queries.
  uint32_t job_ = 0;
  int step_;
  int steps_;
  uint32_t kinds_ = 0;  // two bits for each item that was prepared, the newest lowest
  typename OwnRows<Config>::Finder finder_;
  FoundRow rows_[2];
};

}  // namespace flashattn::gpu::nvidia::sm90
