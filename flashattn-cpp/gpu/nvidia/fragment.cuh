// The accumulator layout that mma.sync and wgmma have in common. Of a warp's 16 rows, lane l holds
// rows l / 4 and l / 4 + 8, and of every 8 columns the two from 2 * (l % 4) on.
#pragma once

#include "common/sequence.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu::nvidia {

// A "slab" is the 16 query rows of one MMA instruction, or in backward its 16 key rows.
inline constexpr int kWarpRows = 16;

template <Type kType>
FA_DEVICE uint32_t from_bf16_pair(uint32_t pair) {
  return kType == Type::kBf16 ? pair : pack<kType>(from_bf16(pair), from_bf16(pair >> 16));
}

// a * b + c on both halves.
template <Type kType>
FA_DEVICE uint32_t packed_fma(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kType == Type::kBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  }
  return c;
}

// The warp's row that is this lane's row 0 or 1.
FA_DEVICE int fragment_row(int r) { return lane_index() / 4 + 8 * r; }

// A fragment rounded to 16 bits. Each four registers are the A operand for 16 of its columns.
template <int kColumns>
struct PackedFragment {
  uint32_t x[kColumns / 4];

  // Row r's pair among the columns 8 * group to 8 * group + 7.
  FA_DEVICE uint32_t& at(int r, int group) { return x[2 * group + r]; }
  FA_DEVICE uint32_t at(int r, int group) const { return x[2 * group + r]; }
};

template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / 4;

  float x[2 * kPerRow];

  // The i-th of this lane's elements in its row r.
  FA_DEVICE float& at(int r, int i) { return x[i / 2 * 4 + 2 * r + i % 2]; }

  // A copy of kCount columns from a multiple of 8 on.
  template <int kCount>
  FA_DEVICE Fragment<kCount> columns(int first) const {
    Fragment<kCount> piece;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) piece.x[i] = x[first / 2 + i];
    return piece;
  }

  FA_DEVICE void scale_row(int r, float factor) {
#pragma unroll
    for (int i = 0; i < kPerRow; ++i) at(r, i) *= factor;
  }

  // Over the four lanes that hold the row.
  FA_DEVICE float row_max(int r) { return max_across<4>(own_max(r)); }

  FA_DEVICE float own_max(int r) {
    float even = at(r, 0);
    float odd = at(r, 1);
#pragma unroll
    for (int i = 2; i < kPerRow; i += 2) {
      even = fmaxf(even, at(r, i));
      odd = fmaxf(odd, at(r, i + 1));
    }
    return fmaxf(even, odd);
  }

  // A bit for each of this lane's elements in a row that lie in the given columns, which may reach
  // past either end.
  FA_DEVICE static uint32_t bits_of(Range columns) {
    static_assert(kPerRow <= 32);
    return static_cast<uint32_t>(bits_before(columns.end) & ~bits_before(columns.begin));
  }

  // Sets the elements of row r to -inf outside the given columns.
  FA_DEVICE void keep_columns(int r, Range columns) {
    const uint32_t kept = bits_of(columns);
#pragma unroll
    for (int i = 0; i < kPerRow; ++i) {
      if ((kept & (1U << i)) == 0) at(r, i) = -kInfinity;
    }
  }

  template <Type kType>
  FA_DEVICE void round_into(PackedFragment<kColumns>& packed) const {
#pragma unroll
    for (int i = 0; i < kPerRow; ++i) packed.x[i] = pack<kType>(x[2 * i], x[2 * i + 1]);
  }

 private:
  FA_DEVICE static uint64_t bits_before(int column) {
    const unsigned span = clamped(column - 2 * (lane_index() % 4), 0, kColumns);
    return (uint64_t{1} << (span / 8 * 2 + lesser(span % 8, 2U))) - 1;
  }
};

// Writes row r of 32 columns to `row`, as far as `columns` (a multiple of 8) reaches. The four
// lanes of a row first trade pairs, so that each can write 16 bytes.
FA_DEVICE void store_row(const PackedFragment<32>& packed, int r, uint16_t* row, int columns) {
  const int part = lane_index() % 4;
  const auto trade = [part](uint32_t& first, uint32_t& second, int partner) {
    const bool upper = (part & partner) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? first : second, partner);
    first = upper ? received : first;
    second = upper ? second : received;
  };
  uint4 pairs{packed.at(r, 0), packed.at(r, 1), packed.at(r, 2), packed.at(r, 3)};
  trade(pairs.x, pairs.y, 1);
  trade(pairs.z, pairs.w, 1);
  trade(pairs.x, pairs.z, 2);
  trade(pairs.y, pairs.w, 2);
  store_if(8 * part < columns, row + 8 * part, pairs);
}

// Scales and rounds a fragment, and writes as many rows and columns of it as exist. `first` is the
// place of its first element.
template <Type kType, int kColumns>
FA_DEVICE void store_fragment(const Fragment<kColumns>& f, float factor, uint16_t* first,
                              int64_t row_stride, int rows, int columns) {
  const int row = fragment_row(0);
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    PackedFragment<32> piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = &f.x[column / 2 + 2 * i];
      piece.x[i] = pack<kType>(pair[0] * factor, pair[1] * factor);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      store_row(piece, r, first + (row + 8 * r) * row_stride + column,
                row + 8 * r < rows ? columns - column : 0);
    }
  }
}

}  // namespace flashattn::gpu::nvidia
