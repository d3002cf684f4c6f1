// Synchronisation of producer and consumer warps.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90.hpp>

#include "gpu/device/warp.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// One lane arrives at a barrier for its warp. racecheck does not see that this orders the other
// lanes' accesses too (tests/hand_offs), so in a build for it they all arrive.
constexpr uint32_t kArrivalsPerWarp = FLASHATTN_RACECHECK ? kLanes : 1;

// An mbarrier. A phase ends when its warps, and the TMA bytes they expect, have arrived.
class Barrier {
 public:
  FA_DEVICE void init(uint32_t warps) { Instructions::init(&word_, warps * kArrivalsPerWarp); }

  // For a lane that has done its warp's work alone.
  FA_DEVICE void arrive() {
    arrive_for_other_lanes();
    Instructions::arrive(&word_);
  }

  FA_DEVICE void arrive_and_expect_tx(uint32_t bytes) {
    arrive_for_other_lanes();
    Instructions::arrive_and_expect_tx(&word_, bytes);
  }

  FA_DEVICE void expect_tx(uint32_t bytes) { Instructions::expect_transaction(&word_, bytes); }

 private:
  using Instructions = cutlass::arch::ClusterTransactionBarrier;

  FA_DEVICE void arrive_for_other_lanes() {
    for (uint32_t lane = 1; lane < kArrivalsPerWarp; ++lane) Instructions::arrive(&word_);
  }

  uint64_t word_;
};

// Waits for the end of the phase with this parity. The calling lanes must be converged.
FA_DEVICE void await_phase(Barrier& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra.uni again; }"
      :
      : "r"(cute::cast_smem_ptr_to_uint(&barrier)), "r"(parity)
      : "memory");
}

// Likewise, but only looks.
FA_DEVICE bool has_ended(Barrier& barrier, uint32_t parity) {
  uint32_t over;
  asm volatile(
      "{ .reg .pred over;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 over, [%1], %2;\n"
      "selp.u32 %0, 1, 0, over; }"
      : "=r"(over)
      : "r"(cute::cast_smem_ptr_to_uint(&barrier)), "r"(parity)
      : "memory");
  return over != 0;
}

// One arrival for the warp, after all its lanes' accesses. A predicate in place of a branch lets
// the compiler see that it stays converged.
FA_DEVICE void arrive_once(Barrier& barrier) {
  __syncwarp();
  asm volatile(
#if FLASHATTN_RACECHECK
      "mbarrier.arrive.shared::cta.b64 _, [%0];"
#else
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
#endif
      :
      : "r"(cute::cast_smem_ptr_to_uint(&barrier))
      : "memory");
}

// TMA and wgmma use the async proxy, which barriers do not order with loads and stores. A thread
// calls this between its own accesses and the barrier that hands the buffer over.
FA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the barrier's phase from ending until this thread's cp.async copies so far have arrived.
FA_DEVICE void count_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
               :
               : "r"(cute::cast_smem_ptr_to_uint(&barrier))
               : "memory");
}

// A pipeline's full and empty barriers. Both sides count items; item n is in stage n % kStages.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  FA_DEVICE void init(int reading_warps, int writing_warps = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writing_warps);
      empty[stage].init(reading_warps);
    }
  }

  FA_DEVICE static uint32_t stage(uint32_t n) { return n % kStages; }

  // The producer waits until item n's stage is free, fills it, and completes its barrier.
  FA_DEVICE void acquire(uint32_t n) { await_phase(empty[stage(n)], phase(n) ^ 1); }
  FA_DEVICE Barrier& barrier(uint32_t n) { return full[stage(n)]; }

  // Each consumer warp awaits item n, and releases it when all its lanes are done.
  FA_DEVICE void await(uint32_t n) { await_phase(full[stage(n)], phase(n)); }
  FA_DEVICE bool has_arrived(uint32_t n) { return has_ended(full[stage(n)], phase(n)); }
  FA_DEVICE void release(uint32_t n) { arrive_once(empty[stage(n)]); }

  // For a stage that TMA refills, after lanes have read it directly and not only by wgmma.
  FA_DEVICE void release_to_tma(uint32_t n) {
    fence_async_proxy();
    release(n);
  }

 private:
  FA_DEVICE static uint32_t phase(uint32_t n) { return n / kStages % 2; }
};

// FlashAttention-3's ping-pong: warpgroups issue wgmma in rotation, so that one's products overlap
// the others' softmax. All must call take and pass equally often.
template <int kWarpgroups>
class PingPong {
 public:
  FA_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  FA_DEVICE void take() const { cutlass::arch::NamedBarrier::sync(kPair, warpgroup_); }

  FA_DEVICE void pass() const {
    cutlass::arch::NamedBarrier::arrive(kPair, warpgroup_ + 1 < kWarpgroups ? warpgroup_ + 1 : 0);
  }

  // Consumes the last warpgroup's final pass.
  FA_DEVICE void finish() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr uint32_t kPair = 256;  // the threads of two warpgroups

  uint32_t warpgroup_;
};

}  // namespace flashattn::gpu::nvidia::sm90
