// Products on the fp16 accumulators, which GeForce cards run at twice the rate of the fp32 ones.
#pragma once

#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// Bounds a lane's sum of a block's weights, so that P V cannot overflow for values up to 255.
inline constexpr float kLargestHalfSumsWeight = 64;

// Sums a product of kInner terms in fp16, kPiece columns at a time, and then sets each element of
// `results` to take(it, its sum).
template <int kInner, int kPiece, int kSlabs, int kColumns, class Left, class Right, class Take>
FA_DEVICE void multiply_in_fp16(Fragment<kColumns> (&results)[kSlabs], const Left& a,
                                const Right& b, const Take& take) {
#pragma unroll
  for (int first = 0; first < kColumns; first += kPiece) {
    PackedFragment<kPiece> sums[kSlabs] = {};
#pragma unroll
    for (int step = 0; step < kInner / 16; ++step) {
      Square rows[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) rows[slab] = a(slab, step);
#pragma unroll
      for (int i = 0; i < kPiece / 16; ++i) {
        const Square columns = b(first / 16 + i, step);
#pragma unroll
        for (int n = 0; n < 2 * kSlabs; ++n) {
          uint32_t* const d = &sums[n / 2].x[4 * i + n % 2 * 2];
          const uint32_t* const x = rows[n / 2].x;
          const uint32_t* const y = &columns.x[n % 2 * 2];
          cute::SM80_16x8x16_F16F16F16F16_TN::fma(d[0], d[1], x[0], x[1], x[2], x[3], y[0], y[1],
                                                  d[0], d[1]);
        }
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i) {
        const auto sum = static_cast<uint16_t>(sums[slab].x[i / 2] >> i % 2 * 16);
        float& result = results[slab].x[first / 2 + i];
        result = take(result, unpack_fp16(sum));
      }
    }
  }
}

}  // namespace flashattn::gpu::nvidia::sm80
