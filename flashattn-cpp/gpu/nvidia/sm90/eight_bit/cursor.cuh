// A consumer's place in rings that advance together. One warp's chain of dependent instructions
// bounds the 8-bit kernel, so this spares it Ring's divisions, and the latency of a wait.
#pragma once

#include "gpu/nvidia/sm90/pipeline.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Looks at a barrier early. If its phase was over, as it usually is, `await` is then only a branch.
class Arrival {
 public:
  FA_DEVICE Arrival(Barrier& barrier, uint32_t parity)
      : barrier_(barrier), parity_(parity), is_over_(has_ended(barrier, parity)) {}

  FA_DEVICE void await(bool is_wanted = true) const {
    asm volatile(
        "{ .reg .pred over;\n"
        "setp.ne.b32 over, %2, 0;\n"
        "@over bra.uni done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra.uni again;\n"
        "done: }"
        :
        : "r"(cute::cast_smem_ptr_to_uint(&barrier_)), "r"(parity_),
          "r"(static_cast<int>(is_over_ || !is_wanted))
        : "memory");
  }

 private:
  Barrier& barrier_;
  const uint32_t parity_;
  const bool is_over_;
};

template <int kStages>
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  FA_DEVICE Cursor next() const {
    const bool wraps = stage == kStages - 1;
    return {wraps ? 0 : stage + 1, wraps ? parity ^ 1 : parity};
  }

  FA_DEVICE Arrival expect(Ring<kStages>& ring) const { return {ring.full[stage], parity}; }
  FA_DEVICE void await(Ring<kStages>& ring) const { await_phase(ring.full[stage], parity); }
  FA_DEVICE void release(Ring<kStages>& ring) const { arrive_once(ring.empty[stage]); }
};

}  // namespace flashattn::gpu::nvidia::sm90
