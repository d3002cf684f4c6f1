// What the kernels tell the compiler about registers and waits. None of it changes a result.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu::amd {

// Gives x, in a way that keeps what is computed from it inside the loop. Otherwise cheap addresses,
// and the invariants of options that are not even set, would occupy vector registers throughout.
FA_DEVICE int afresh(int x) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Gives a kernel's only parameter, in a way that makes the compiler read it anew. Otherwise it
// reads every field ahead of the loops, and runs out of scalar registers to keep them in.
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

// Waits for all loads from global memory. The compiler would do so by itself, but after branches it
// cannot tell that it has, and waits again when the next ones have just started.
FA_DEVICE void await_loads() {
#if defined(__HIP_DEVICE_COMPILE__)
  constexpr int kOnlyVectorMemory = 0x0F70;  // vmcnt is 0, and the other counters at their limits
  __builtin_amdgcn_s_waitcnt(kOnlyVectorMemory);
#endif
}

}  // namespace flashattn::gpu::amd
