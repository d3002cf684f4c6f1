// The AMD GPU compiler's builtins, which the emulator defines for the host.
#pragma once

#include <cstdint>

#include "gpu/amd/dialect.h"

#define FA_DEVICE __device__ __forceinline__

namespace flashattn::gpu::amd::builtin {

// All lanes of a wave make each of the next five calls together.

// The x of lane `lane` % 64, which each lane chooses for itself.
FA_DEVICE uint32_t permute(uint32_t x, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, static_cast<int>(x));
}

FA_DEVICE uint32_t first_lane(uint32_t x) { return __builtin_amdgcn_readfirstlane(x); }

FA_DEVICE uint64_t ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }

// Both barriers also order the memory accesses of the threads that meet there.
FA_DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

FA_DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// These three are right to one unit in the last place, and flush subnormal numbers to 0.
FA_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FA_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
FA_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Both round to nearest even; the first number goes into the low half.
FA_DEVICE uint32_t pack_fp16(float low, float high) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t,
                            Pair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

FA_DEVICE uint32_t pack_bf16(float low, float high) {
  using Pair = __bf16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Pair{static_cast<__bf16>(low), static_cast<__bf16>(high)});
}

FA_DEVICE float unpack_fp16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

}  // namespace flashattn::gpu::amd::builtin
