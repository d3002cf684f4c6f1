// Finds the cache rows that a warp copies. Its lanes look up several steps at once, and prefetch
// the page-table entries or indices for the next such lookup.
#pragma once

#include "gpu/kernels/latent/job.cuh"
#include "gpu/nvidia/latent/latent.h"

namespace flashattn::gpu::nvidia {

struct FoundRow {
  uintptr_t bits;  // a valid address, plus 1 if the row is missing

  FA_DEVICE const uint4* chunks() const {
    return reinterpret_cast<const uint4*>(bits & ~uintptr_t{1});
  }
  FA_DEVICE bool missing() const { return (bits & 1) != 0; }
};

// kRowLanes neighbouring lanes of kThreads threads copy each row of a step.
template <Type kCache, int kStepKeys, int kThreads, int kRowLanes>
class RowFinder {
 public:
  static constexpr int kOwnRows = kStepKeys * kRowLanes / kThreads;

  FA_DEVICE static unsigned own_row(unsigned thread, unsigned j) {
    return thread % kThreads / kRowLanes + j * (kThreads / kRowLanes);
  }

  FA_DEVICE void begin(const Attention& a, const LatentJob& job) {
    lookup_.start(a, job, key(job, 0));
    __syncwarp();
  }

  // Call for every step, in order. A bad page or index clears job.good.
  FA_DEVICE void enter(const Attention& a, LatentJob& job, unsigned step) {
    if (step % kSteps != 0) return;
    const int own = key(job, step);
    const KeyLookup::Row row = lookup_.finish<kCache>(a, job, own);
    if (row.state == ListedKey::kBad) job.good = false;
    found_ = reinterpret_cast<uintptr_t>(row.chunks) | (row.state != ListedKey::kFound);
    lookup_.start(a, job, own + kSteps * kStepKeys);
    __syncwarp();
  }

  // The lane's row j of that step.
  FA_DEVICE FoundRow row(unsigned step, unsigned j) const {
    const unsigned lane =
        step % kSteps * kWarpRows + j * kAbreast + thread_index() % kLanes / kRowLanes;
    const uintptr_t found = __shfl_sync(kAllLanes, found_, lane);
    return {found};
  }

 private:
  static constexpr int kAbreast = kLanes / kRowLanes;
  static constexpr int kWarpRows = kOwnRows * kAbreast;
  static constexpr int kSteps = kLanes / kWarpRows;

  // The key that this lane looks up.
  FA_DEVICE static int key(const LatentJob& job, unsigned first_step) {
    const unsigned thread = thread_index();
    const unsigned lane = thread % kLanes;
    const unsigned copier = thread - lane + lane % kAbreast * kRowLanes;
    return job.keys.begin + (first_step + lane / kWarpRows) * kStepKeys +
           own_row(copier, lane % kWarpRows / kAbreast);
  }

  KeyLookup lookup_;
  uintptr_t found_ = 0;
};

}  // namespace flashattn::gpu::nvidia
