// The matrix product of the forward and backward kernels.
#pragma once

#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace flashattn::cpu::FA_TARGET {

// The accumulators, kRegisterRows by kPanelVectors, fit the 16 registers of x86 before AVX-512.
inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
#if FA_LANES == 16 || defined(__aarch64__)
inline constexpr int kRegisterRows = 8;
#else
inline constexpr int kRegisterRows = 6;
#endif

// One number for each query row of a panel. Matrices with queries in the lanes are arrays of these.
struct Lanes {
  Floats vector[kPanelVectors];
};

// The left factor. A RegisterTile only ever broadcasts its words, so any strides will do.
struct Matrix {
  const float* data;
  ptrdiff_t row_stride;
  ptrdiff_t column_stride;
};

// The micro-kernel: a part of a product, with its accumulators in registers.
template <class Operands, int kVectors, int kRows>
class RegisterTile {
 public:
  FA_INLINE explicit RegisterTile(int first_row) : first_row_(first_row) {}

  // Adds its part of `left`, which has `depth` > 0 columns, times `right`.
  FA_INLINE void add(Matrix left, const Lanes* right, int depth) {
    if (depth <= 0) __builtin_unreachable();
    const float* column = left.data + first_row_ * left.row_stride;
#pragma GCC unroll 4
    for (const Lanes* const end = right + depth; right != end; ++right) {
      FA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats word = broadcast(column[row * left.row_stride]);
        FA_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums_[row][v] = Operands::accumulate(sums_[row][v], word, right->vector[v]);
        }
      }
      column += left.column_stride;
    }
  }

  template <class Consume>
  FA_INLINE void hand_to(const Consume& consume) const {
    FA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) consume(first_row_ + row, v, sums_[row][v]);
    }
  }

 private:
  Floats sums_[kRows][kVectors] = {};
  int first_row_;
};

template <class Operands, int kVectors, class Body>
FA_INLINE void for_each_register_tile(int rows, Prefetcher& prefetcher, const Body& body) {
  // Fewer than four rows cannot hide an FMA's latency, so 6 + 2 rows run as 4 + 4.
  const int tiled =
      rows > kRegisterRows && rows % kRegisterRows == 2 && kRegisterRows == 6 ? rows - 8 : rows;
  int row = 0;
  for (; row + kRegisterRows <= tiled; row += kRegisterRows) {
    prefetcher.step();
    body(RegisterTile<Operands, kVectors, kRegisterRows>(row));
  }
  for (; row + 4 <= rows; row += 4) {
    prefetcher.step();
    body(RegisterTile<Operands, kVectors, 4>(row));
  }
  for (; row < rows; ++row) body(RegisterTile<Operands, kVectors, 1>(row));
}

// Consumes a product by storing its sums, or adding them to what is there. AMX does either without
// vectors. Rows lie `pitch` floats apart.
template <bool kAdds>
struct Into {
  float* data;
  ptrdiff_t pitch;

  FA_INLINE void operator()(int row, ptrdiff_t v, Floats sum) const {
    float* const to = data + row * pitch + v * kLanes;
    store(to, kAdds ? load<Floats>(to) + sum : sum);
  }
};

FA_INLINE Into<false> store_to(Lanes* sums) { return {reinterpret_cast<float*>(sums), kPanelRows}; }
FA_INLINE Into<true> add_to(Lanes* sums) { return {reinterpret_cast<float*>(sums), kPanelRows}; }

// Calls `add` with each micro-kernel of a product of `rows` rows, and consume(row, vector, sums)
// with each vector of the result. It steps the prefetcher meanwhile.
template <class Operands, int kVectors, class Add, class Consume>
FA_INLINE void sum_tiles(int rows, Prefetcher& prefetcher, const Add& add, const Consume& consume) {
  if constexpr (Operands::kUsesTmm) {
    Operands::template Tile<kVectors>::sum_all(rows, prefetcher, add, consume);
  } else {
    for_each_register_tile<Operands, kVectors>(rows, prefetcher, [&](auto&& tile) FA_INLINE_LAMBDA {
      add(tile);
      tile.hand_to(consume);
    });
  }
}

// Likewise for `left`, of `rows` by `depth` > 0 words, times the first kVectors vectors of `right`.
template <class Operands, int kVectors, class Consume>
FA_INLINE void multiply(Matrix left, int rows, const Lanes* right, int depth,
                        Prefetcher& prefetcher, const Consume& consume) {
  sum_tiles<Operands, kVectors>(
      rows, prefetcher, [&](auto& tile) FA_INLINE_LAMBDA { tile.add(left, right, depth); },
      consume);
}

}  // namespace flashattn::cpu::FA_TARGET
