// The micro-kernel on AMX's matrix registers. Each of these "tmm" holds a square of 16 x 16 words.
#pragma once

#include <type_traits>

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
  // As sum_tiles.
  template <class Add, class Consume>
  static FA_INLINE void sum_all(int rows, Prefetcher& prefetcher, const Add& add,
                                const Consume& consume) {
    sum_through_buffer({0, rows}, prefetcher, add, consume);
  }

  // Whole squares are summed where they lie.
  template <class Add, bool kAdds>
  static FA_INLINE void sum_all(int rows, Prefetcher& prefetcher, const Add& add,
                                const Into<kAdds>& into) {
    const int whole = rows & -kTmmSide;
    for (int row = 0; row < whole; row += kMostRows) {
      const TmmTile tile({row, whole}, prefetcher);
      float* const sums = into.data + row * into.pitch;
      if constexpr (kAdds) {
        tile.load_sums(sums, into.pitch);
      } else {
        tile.clear_sums();
      }
      add(tile);
      tile.store_sums(sums, into.pitch);
    }
    sum_through_buffer({whole, rows}, prefetcher, add, into);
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

 private:
  static constexpr int kMostRows = 2 * kTmmSide;
  static constexpr ptrdiff_t kWordBytes = sizeof(float);
  // The numbers of the tmm. The sums and the right factor have one for each vector.
  static constexpr int kUpperSums = 0;
  static constexpr int kLowerSums = 2;
  static constexpr int kUpperLeft = 4;
  static constexpr int kLowerLeft = 5;
  static constexpr int kRight = 6;

  template <int kNumber>
  using Number = std::integral_constant<int, kNumber>;

  // Takes as many of the rows as it can.
  FA_INLINE TmmTile(Range rows, Prefetcher& prefetcher)
      : first_row_(rows.begin), rows_(lesser(kMostRows, rows.size())) {
    for (int i = 0; i < kMostRows; i += kRegisterRows) prefetcher.step();
  }

  // The vectors consume a tile's sums while AMX computes those of the next.
  template <class Add, class Consume>
  static FA_INLINE void sum_through_buffer(Range rows, Prefetcher& prefetcher, const Add& add,
                                           const Consume& consume) {
    Lanes sums[kMostRows];
    const auto hand_over = [&](int first, int count) FA_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) {
        FA_UNROLL
        for (int v = 0; v < kVectors; ++v) consume(first + i, v, sums[i].vector[v]);
      }
    };
    for (int row = rows.begin; row < rows.end; row += kMostRows) {
      const TmmTile tile({row, rows.end}, prefetcher);
      tile.clear_sums();
      add(tile);
      if (row > rows.begin) hand_over(row - kMostRows, kMostRows);
      tile.store_sums(reinterpret_cast<float*>(sums), kPanelRows);
      if (row + kMostRows >= rows.end) hand_over(row, tile.rows_);
    }
  }

  FA_INLINE void add_squares(const float* left, ptrdiff_t pitch, const Lanes* right) const {
    const ptrdiff_t pitch_bytes = pitch * kWordBytes;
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

  // Calls visit(number of the tmm, offset) for each square of the sums.
  template <class Visit>
  FA_INLINE void for_each_square(ptrdiff_t pitch, const Visit& visit) const {
    visit(Number<kUpperSums>{}, 0);
    if constexpr (kVectors == 2) visit(Number<kUpperSums + 1>{}, kLanes);
    if (rows_ <= kTmmSide) return;
    visit(Number<kLowerSums>{}, kTmmSide * pitch);
    if constexpr (kVectors == 2) visit(Number<kLowerSums + 1>{}, kTmmSide * pitch + kLanes);
  }

  FA_INLINE void clear_sums() const {
    for_each_square(0, [](auto number, ptrdiff_t /*at*/)
                           FA_INLINE_LAMBDA { tmm::zero<decltype(number)::value>(); });
  }

  FA_INLINE void load_sums(const float* from, ptrdiff_t pitch) const {
    for_each_square(pitch, [&](auto number, ptrdiff_t at) FA_INLINE_LAMBDA {
      tmm::load<decltype(number)::value>(from + at, pitch * kWordBytes);
    });
  }

  FA_INLINE void store_sums(float* to, ptrdiff_t pitch) const {
    for_each_square(pitch, [&](auto number, ptrdiff_t at) FA_INLINE_LAMBDA {
      tmm::store<decltype(number)::value>(to + at, pitch * kWordBytes);
    });
  }

  int first_row_;
  int rows_;
};

}  // namespace flashattn::cpu::FA_TARGET
