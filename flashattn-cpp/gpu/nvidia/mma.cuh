// A warp's tensor-core products, and the shared-memory tiles that feed them.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// Adds to 8 columns of `sum` the product of 16 columns of `a` with the 16 x 8 operand (b0, b1).
template <Type kType, int kColumns, int kInner>
FA_DEVICE void mma(Fragment<kColumns>& sum, int group, const PackedFragment<kInner>& a, int step,
                   uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<kType == Type::kBf16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;
  float* d = &sum.x[4 * group];
  const uint32_t* x = &a.x[4 * step];
  Atom::fma(d[0], d[1], d[2], d[3], x[0], x[1], x[2], x[3], b0, b1, d[0], d[1], d[2], d[3]);
}

// Each lane names one of the rows of four 8 x 8 matrices.
template <bool kTransposed>
FA_DEVICE void read_matrices(const cute::uint128_t& row, uint32_t (&x)[2][2]) {
  using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Atom::copy(row, x[0][0], x[0][1], x[1][0], x[1][1]);
}

// Rows of 16-byte chunks, swizzled so that eight rows of one chunk fall into different banks.
template <int kRows, int kRowBytes>
struct alignas(128) SwizzledTile {
  static constexpr int kHeight = kRows;
  static constexpr int kChunks = kRowBytes / 16;

  cute::uint128_t chunks[kRows * kChunks];

  FA_DEVICE static unsigned index(unsigned row, unsigned chunk) {
    const unsigned twist = kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks;
    return row * kChunks + chunk / 8 * 8 + (chunk % 8 ^ twist);
  }

  FA_DEVICE cute::uint128_t& at(unsigned row, unsigned chunk) { return chunks[index(row, chunk)]; }

  // The warp reads 16 rows of two chunks as four 8 x 8 matrices of 16-bit units, as x[chunk][rows].
  // Lane l gets units 2 * (l % 4) and the next of row l / 4, of each matrix or of its transpose.
  template <bool kTransposed>
  FA_DEVICE void read(int lane, int first_row, int first_chunk, uint32_t (&x)[2][2]) {
    read_matrices<kTransposed>(at(first_row + lane % 16U, first_chunk + lane / 16U), x);
  }
};

// Like copy_async, for 16 bytes that are read once: L2 drops them first, and so keeps lengths, page
// tables and code.
FA_DEVICE void stream_async(uint32_t to, const void* from, bool exists) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(exists ? 16 : 0), "l"(policy));
}

// The address to give stream_async. ptxas 12.9 miscompiles that copy if part of the address is in a
// uniform register, so a shuffle hides that the address is warp-uniform.
FA_DEVICE uint32_t stream_target(void* shared, int lane) {
  return __shfl_sync(kAllLanes, cute::cast_smem_ptr_to_uint(shared) + lane, lane) - lane;
}

}  // namespace flashattn::gpu::nvidia
