// Rounds a forward kernel's output, and notices if quick steps have overflowed.
#pragma once

#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia {

inline constexpr int kPieceColumns = 32;

// What a row's `residue` starts from: 0, unless its state is beyond the limits of quick steps.
FA_DEVICE uint32_t first_residue(float row_max, float row_sum, float largest_max = kLargestRowMax) {
  return (row_sum < kLargestSum) & (fabsf(subtrahend(row_max)) < largest_max) ? 0 : 0x7FFF;
}

// Scales and rounds the output, and calls store(column, piece) for every kPieceColumns. A row's
// `residue` sums output * 0, so it stays 0 unless there is a NaN or an infinity.
template <Type kType, int kColumns, class Store>
FA_DEVICE void round_output(Fragment<kColumns>& out, const float (&factor)[2],
                            uint32_t (&residue)[2], const Store& store) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPieceColumns) {
    PackedFragment<kPieceColumns> piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = &out.x[column / 2 + 2 * i];
      piece.x[i] = pack<kType>(pair[0] * factor[i % 2], pair[1] * factor[i % 2]);
      residue[i % 2] = packed_fma<kType>(piece.x[i], 0, residue[i % 2]);
    }
    store(column, piece);
  }
}

}  // namespace flashattn::gpu::nvidia
