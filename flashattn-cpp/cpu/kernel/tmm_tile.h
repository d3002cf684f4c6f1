// The micro-kernel on AMX's matrix registers. Each of these "tmm" holds a square of 16 x 16 words.
#pragma once

#include FA_TMM
#include "cpu/kernel/product.h"

namespace flashattn::cpu::FA_TARGET {

inline constexpr int kTmmSide = kLanes;

// The thread may use the tmm in its scope. After it, they add nothing to a switch of threads or to
// a signal's frame, and do not keep the core from its deeper sleep.
class TmmScope {
 public:
  FA_INLINE TmmScope() { tmm::configure(&kSquares); }
  FA_INLINE ~TmmScope() { tmm::release(); }
  TmmScope(const TmmScope&) = delete;
  TmmScope& operator=(const TmmScope&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static constexpr Config kSquares{
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

// As RegisterTile, but a row of the left factor has to be contiguous. Its sums are up to 2 x 2
// squares, so that each square that it loads serves two products.
template <int kVectors>
class TmmTile {
 public:
  static constexpr int kMostRows = 2 * kTmmSide;

  FA_INLINE TmmTile(int first_row, int rows) : first_row_(first_row), rows_(rows) {
    tmm::zero<kUpperSums>();
    tmm::zero<kLowerSums>();
    if constexpr (kVectors == 2) {
      tmm::zero<kUpperSums + 1>();
      tmm::zero<kLowerSums + 1>();
    }
  }

  FA_INLINE void add(Matrix left, const Lanes* right, int depth) const {
    const float* const rows = left.data + first_row_ * left.row_stride;
    const int whole = rows_ % kTmmSide == 0 ? depth & -kTmmSide : 0;
    int word = 0;
    for (; word < whole; word += kTmmSide) add_squares(rows + word, left.row_stride, right + word);
    for (; word < depth; word += kTmmSide) {
      add_padded(rows + word, left.row_stride, right + word, lesser(kTmmSide, depth - word));
    }
  }

  template <class Consume>
  FA_INLINE void hand_to(const Consume& consume) const {
    Lanes sums[kMostRows];
    store_sums<kUpperSums>(sums);
    if (rows_ > kTmmSide) store_sums<kLowerSums>(sums + kTmmSide);
#pragma GCC unroll 4
    for (int row = 0; row < rows_; ++row) {
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) consume(first_row_ + row, v, sums[row].vector[v]);
    }
  }

 private:
  // The numbers of the tmm. The sums and the right factor have one for each vector.
  static constexpr int kUpperSums = 0;
  static constexpr int kLowerSums = 2;
  static constexpr int kUpperLeft = 4;
  static constexpr int kLowerLeft = 5;
  static constexpr int kRight = 6;

  FA_INLINE void add_squares(const float* left, ptrdiff_t pitch, const Lanes* right) const {
    const ptrdiff_t pitch_bytes = pitch * ptrdiff_t{sizeof(float)};
    tmm::load<kUpperLeft>(left, pitch_bytes);
    tmm::load<kRight>(right->vector, sizeof(Lanes));
    tmm::multiply_add<kUpperSums, kUpperLeft, kRight>();
    if constexpr (kVectors == 2) {
      tmm::load<kRight + 1>(right->vector + 1, sizeof(Lanes));
      tmm::multiply_add<kUpperSums + 1, kUpperLeft, kRight + 1>();
    }
    if (rows_ <= kTmmSide) return;
    tmm::load<kLowerLeft>(left + kTmmSide * pitch, pitch_bytes);
    tmm::multiply_add<kLowerSums, kLowerLeft, kRight>();
    if constexpr (kVectors == 2) tmm::multiply_add<kLowerSums + 1, kLowerLeft, kRight + 1>();
  }

  // At the factors' edges. What lies beyond them may be NaN, or no memory, so they are copied.
  __attribute__((noinline)) void add_padded(const float* left, ptrdiff_t pitch, const Lanes* right,
                                            int depth) const {
    Floats padded_left[kMostRows];
    const auto exists = static_cast<__mmask16>((1U << depth) - 1);
    for (int row = 0; row < round_up(rows_, kTmmSide); ++row) {
      padded_left[row] = _mm512_maskz_loadu_ps(exists, left + lesser(row, rows_ - 1) * pitch);
    }
    Lanes padded_right[kTmmSide];
    for (int word = 0; depth < kTmmSide && word < kTmmSide; ++word) {
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        padded_right[word].vector[v] = word < depth ? right[word].vector[v] : Floats{};
      }
    }
    add_squares(reinterpret_cast<const float*>(padded_left), kLanes,
                depth < kTmmSide ? padded_right : right);
  }

  template <int kSums>
  static FA_INLINE void store_sums(Lanes* to) {
    tmm::store<kSums>(to->vector, sizeof(Lanes));
    if constexpr (kVectors == 2) tmm::store<kSums + 1>(to->vector + 1, sizeof(Lanes));
  }

  int first_row_;
  int rows_;
};

}  // namespace flashattn::cpu::FA_TARGET
