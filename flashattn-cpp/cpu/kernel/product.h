// The matrix product that serves both K * Q^T and V^T * P^T.
#pragma once

#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace flashattn::cpu::FA_TARGET {

// The sums of kTileRows by kPanelVectors vectors stay in registers, of which x86 has 16 until
// AVX-512.
inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
#if FA_LANES == 16 || defined(__aarch64__)
inline constexpr int kTileRows = 8;
#else
inline constexpr int kTileRows = 6;
#endif

// One number for each query row of a panel. Matrices with queries in the lanes are arrays of these.
struct Lanes {
  Floats vector[kPanelVectors];
};

// The left factor. Its words are only ever broadcast, so any strides will do.
struct Matrix {
  const float* data;
  ptrdiff_t row_stride;
  ptrdiff_t column_stride;
};

template <class Operands, int kVectors, int kRows, class Consume>
FA_INLINE void multiply_tile(Matrix left, int first_row, const Lanes* right, int depth,
                             const Consume& consume) {
  if (depth <= 0) __builtin_unreachable();
  Floats sums[kRows][kVectors] = {};
  const float* column = left.data + first_row * left.row_stride;
#pragma GCC unroll 4
  for (const Lanes* const end = right + depth; right != end; ++right) {
    FA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats word = broadcast(column[row * left.row_stride]);
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = Operands::accumulate(sums[row][v], word, right->vector[v]);
      }
    }
    column += left.column_stride;
  }
  FA_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) consume(first_row + row, v, sums[row][v]);
  }
}

// Multiplies `left`, of `rows` by `depth` > 0 words, with the first kVectors vectors of `right`,
// and calls consume(row, vector, sums) with each vector of the result. Steps the prefetcher
// meanwhile.
template <class Operands, int kVectors, class Consume>
FA_INLINE void multiply(Matrix left, int rows, const Lanes* right, int depth,
                        Prefetcher& prefetcher, const Consume& consume) {
  // Fewer than four rows cannot hide the latency of a sum, so 6 + 2 rows are taken as 4 + 4.
  const int tiled = rows > kTileRows && rows % kTileRows == 2 && kTileRows == 6 ? rows - 8 : rows;
  int row = 0;
  for (; row + kTileRows <= tiled; row += kTileRows) {
    prefetcher.step();
    multiply_tile<Operands, kVectors, kTileRows>(left, row, right, depth, consume);
  }
  for (; row + 4 <= rows; row += 4) {
    prefetcher.step();
    multiply_tile<Operands, kVectors, 4>(left, row, right, depth, consume);
  }
  for (; row < rows; ++row) multiply_tile<Operands, kVectors, 1>(left, row, right, depth, consume);
}

}  // namespace flashattn::cpu::FA_TARGET
