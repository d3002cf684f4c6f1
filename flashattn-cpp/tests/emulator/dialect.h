// Takes the place of the GPU compiler: HIP's keywords and the builtins of gfx942, for the host.
#pragma once

#include <cstddef>
#include <utility>

#include "tests/emulator/lane.h"

#define __host__
#define __device__
#define __global__ __attribute__((noinline))
#define __launch_bounds__(...)  // the emulator reads them from the real code object

// Blocks run one at a time, so one copy of a variable serves all. Nothing may touch the gaps.
#define FA_IN_LDS static __attribute__((used, section("flashattn_lds")))
#define FA_LDS_GAP(number) FA_IN_LDS char lds_gap_##number[1024];
#define FA_LDS_GAP_OF(counter) FA_LDS_GAP(counter)
#define __shared__ FA_LDS_GAP_OF(__COUNTER__) FA_IN_LDS

#define FA_BUILTIN inline __attribute__((always_inline))

namespace flashattn::emulator {

using Float4 = float __attribute__((ext_vector_type(4)));
using Half4 = _Float16 __attribute__((ext_vector_type(4)));
using Short4 = short __attribute__((ext_vector_type(4)));

FA_BUILTIN Quad together(Operation operation, Quad operands = {}, Quad sums = {}) {
  return switch_fibers(arrive(operation, operands, sums));
}

template <class Four>
FA_BUILTIN Float4 mfma(Operation operation, Four a, Four b, Float4 sums) {
  const auto operands = __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
  return __builtin_bit_cast(Float4, together(operation, __builtin_bit_cast(Quad, operands),
                                             __builtin_bit_cast(Quad, sums)));
}

// The unit for exp2, log2 and reciprocals knows no subnormal numbers.
FA_BUILTIN float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x;
}

template <class Signature>
struct Caller;

template <class... Parameters>
struct Caller<void (*)(Parameters...)> {
  static constexpr uint64_t kBytes = (sizeof(Parameters) + ...);

  __attribute__((no_sanitize("kernel-address"))) static void run(void (*address)(),
                                                                 void* const* arguments) {
    call(address, arguments, std::index_sequence_for<Parameters...>{});
  }

  template <size_t... kIndex>
  __attribute__((no_sanitize("kernel-address"))) static void call(
      void (*address)(), void* const* arguments, std::index_sequence<kIndex...> /*indices*/) {
    reinterpret_cast<void (*)(Parameters...)>(address)(
        *static_cast<const Parameters*>(arguments[kIndex])...);
  }
};

}  // namespace flashattn::emulator

namespace flashattn::gpu::amd {

using emulator::block_in_grid;
using emulator::blocks_of_grid;
using emulator::dynamic_lds;
using emulator::thread_in_block;
using emulator::threads_of_block;

// The code that launches is compiled here only so that it names the kernels. The linker drops it.
template <auto kKernel>
const void* kernel_handle() {
  using Caller = emulator::Caller<decltype(kKernel)>;
  static const emulator::HostKernel kEntry
      __attribute__((used, retain, aligned(8), section("flashattn_kernels"))) = {
          reinterpret_cast<void (*)()>(kKernel), Caller::run, Caller::kBytes};
  return &kEntry;
}

}  // namespace flashattn::gpu::amd

FA_BUILTIN int __builtin_amdgcn_ds_bpermute(int address, int x) {
  namespace emulator = flashattn::emulator;
  const emulator::Quad operands = {static_cast<uint32_t>(x), static_cast<uint32_t>(address)};
  return static_cast<int>(emulator::together(emulator::Operation::kPermute, operands)[0]);
}

FA_BUILTIN uint32_t __builtin_amdgcn_readfirstlane(uint32_t x) {
  namespace emulator = flashattn::emulator;
  return emulator::together(emulator::Operation::kFirstLane, emulator::Quad{x})[0];
}

FA_BUILTIN uint64_t __builtin_amdgcn_ballot_w64(bool condition) {
  namespace emulator = flashattn::emulator;
  const emulator::Quad mask =
      emulator::together(emulator::Operation::kBallot, emulator::Quad{condition});
  return uint64_t{mask[1]} << 32 | mask[0];
}

FA_BUILTIN void __builtin_amdgcn_wave_barrier() {
  flashattn::emulator::together(flashattn::emulator::Operation::kWaveBarrier);
}

FA_BUILTIN void __builtin_amdgcn_s_barrier() {
  flashattn::emulator::together(flashattn::emulator::Operation::kBlockBarrier);
}

// The last three arguments broadcast parts of the operands. No kernel does, so they must be 0.
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, ...) \
  FA_MFMA(Half4, kMfmaFp16, a, b, sums, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, ...) \
  FA_MFMA(Short4, kMfmaBf16, a, b, sums, __VA_ARGS__)
#define FA_MFMA(Four, operation, a, b, sums, cbsz, abid, blgp)  \
  ({                                                            \
    static_assert((cbsz) == 0 && (abid) == 0 && (blgp) == 0);   \
    flashattn::emulator::mfma<flashattn::emulator::Four>(       \
        flashattn::emulator::Operation::operation, a, b, sums); \
  })

// Each byte of `selector` picks one of the 8 bytes of high:low, the sign of an odd one, 0 or 0xFF.
FA_BUILTIN uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
#pragma unroll
  for (int shift = 0; shift < 32; shift += 8) {
    const uint32_t pick = selector >> shift & 0xFF;
    uint32_t byte = pick == 12 ? 0 : 0xFF;
    if (pick < 8) byte = bytes >> 8 * pick & 0xFF;
    if (pick >= 8 && pick < 12) byte = (bytes >> (16 * (pick - 8) + 15) & 1) * 0xFF;
    result |= byte << shift;
  }
  return result;
}

FA_BUILTIN float __builtin_amdgcn_exp2f(float x) {
  return flashattn::emulator::flushed(__builtin_exp2f(x));
}

FA_BUILTIN float __builtin_amdgcn_logf(float x) {
  return __builtin_log2f(flashattn::emulator::flushed(x));
}

FA_BUILTIN float __builtin_amdgcn_rcpf(float x) {
  return flashattn::emulator::flushed(1 / flashattn::emulator::flushed(x));
}

// Memory is coherent here, and nothing is scheduled.
FA_BUILTIN void __builtin_amdgcn_fence(int /*order*/, const char* /*scope*/) {}
FA_BUILTIN void __builtin_amdgcn_sched_barrier(int /*mask*/) {}
