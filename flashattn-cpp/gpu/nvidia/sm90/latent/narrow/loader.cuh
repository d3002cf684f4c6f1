// The tile scheduler's warp, and the producers, which copy the cache's rows.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "gpu/nvidia/latent/row_finder.cuh"
#include "gpu/nvidia/sm90/latent/narrow/shared.cuh"

namespace flashattn::gpu::nvidia::sm90::narrow {

template <Type kCache>
FA_DEVICE void find_jobs(const LatentParams& params, Shared<kCache>& shared) {
  shared.search.start(params);
  for (uint32_t n = 0;; ++n) {
    LatentJob& job = shared.jobs[shared.job_ring.stage(n)];
    shared.job_ring.acquire(n);
    shared.search.next(params, job);
    arrive_once(shared.job_ring.barrier(n));
    if (uniform(job.steps) == 0) return;
  }
}

// Each warp copies 16 rows of a step, and has two lanes for each.
template <Type kCache>
class Loader {
 public:
  FA_DEVICE Loader(const Attention& a, Shared<kCache>& shared) : a_(a), shared_(shared) {}

  FA_DEVICE void run() {
    shared_.for_each_job([&](LatentJob& job, uint32_t first, int steps) {
      Finder finder;
      finder.begin(a_, job);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        finder.enter(a_, job, step);
        load(first + step, finder.row(step, 0));
      }
    });
  }

 private:
  static constexpr int kRowLanes = 2;
  using Row = LatentRow<kCache>;
  using Finder = RowFinder<kCache, kLatentKeys, kTeamWarps * kLanes, kRowLanes>;

  FA_DEVICE static unsigned lane() { return threadIdx.x % kLanes; }
  FA_DEVICE static unsigned key() { return Finder::own_row(threadIdx.x, 0); }
  FA_DEVICE bool has_rotary() const { return a_.head_size > kLatentChannels; }

  // Rows of a run that are adjacent in the cache go in one copy, by the first row's lane.
  FA_DEVICE int rows_to_copy(FoundRow source) const {
    const uintptr_t before = shuffle_up(source.bits, kRowLanes);
    const bool follows =
        key() % kRunKeys != 0 && has_rotary() && source.bits == before + 16 * Row::kChunks;
    const bool leads = !follows && lane() % kRowLanes == 0;
    const uint32_t later_leaders = (ballot(leads) >> 1 | 1U << (kLanes - 1)) >> lane();
    return leads && !source.missing() ? (lowest_one(later_leaders) + 1) / kRowLanes : 0;
  }

  FA_DEVICE void load(uint32_t item, FoundRow source) const {
    const int chunks = source.missing() ? 0 : has_rotary() ? Row::kChunks : Row::kLatentChunks;
    const int bytes = 16 * chunks * rows_to_copy(source);
    const int all_bytes = sum_of_lanes(bytes);
    cute::uint128_t* const target = shared_.stage(item).row(key());
    Barrier& barrier = shared_.row_ring.barrier(item);

    shared_.row_ring.acquire(item);
    shared_.notes_of(item).missing[key()] = source.missing();
    // Missing rows and channels become zeros.
    if (any_lane(chunks < Row::kChunks)) {
#pragma unroll 1
      for (int c = chunks + lane() % kRowLanes; c < Row::kChunks; c += kRowLanes) target[c] = {};
      fence_async_proxy();
    }
    if (lane() == 0) barrier.expect_tx(all_bytes);
    arrive_once(barrier);
    __syncwarp();
    if (bytes > 0) stream_bulk(target, source.chunks(), bytes, barrier);
    __syncwarp();
  }

  // L2 drops these bytes first, as after stream_async.
  FA_DEVICE static void stream_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;"
        :
        : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes),
          "r"(cute::cast_smem_ptr_to_uint(&barrier)),
          "l"(static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST))
        : "memory");
  }

  const Attention& a_;
  Shared<kCache>& shared_;
};

}  // namespace flashattn::gpu::nvidia::sm90::narrow
