// What the kernels tell the compiler about registers and waits. None of it changes a result.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu::amd {

// Returns a kernel's only parameter opaquely, so that its fields are loaded where they are used.
// Otherwise the compiler loads all of them before the loops, and runs out of scalar registers.
template <class Parameters>
FA_DEVICE const Parameters& reread([[maybe_unused]] const Parameters& parameters) {
#if defined(__HIP_DEVICE_COMPILE__)
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Parameters*)address;  // NOLINT(google-readability-casting): leaves address space 4
#else
  return parameters;
#endif
}

// Waits for all global loads. The compiler would too, but after a branch it loses track, and waits
// again just after the next loads are issued.
FA_DEVICE void await_loads() {
#if defined(__HIP_DEVICE_COMPILE__)
  constexpr int kOnlyVectorMemory = 0x0F70;  // vmcnt is 0, and the other counters at their limits
  __builtin_amdgcn_s_waitcnt(kOnlyVectorMemory);
#endif
}

}  // namespace flashattn::gpu::amd
