// A warp's two kinds of product over split tiles. Each is three products of fp16 parts.
#pragma once

#include "gpu/nvidia/fp32/scores.cuh"
#include "gpu/nvidia/fp32/split.cuh"

namespace flashattn::gpu::nvidia::fp32 {

struct SplitSquare {
  Square high;
  Square low;
};

// Adds a * b to the 16 columns from 16 * index on. kSwapped adds the terms in the order that the
// transposed product has, which gives the same bits.
template <bool kSwapped = false, int kSlabs, int kColumns>
FA_DEVICE void add_product(Fragment<kColumns> (&sums)[kSlabs], int index,
                           const SplitSquare (&a)[kSlabs], const SplitSquare& b) {
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    const Square& columns = term == (kSwapped ? 0 : 1) ? b.low : b.high;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Square& rows = term == (kSwapped ? 1 : 0) ? a[slab].low : a[slab].high;
      mma<Type::kFp16>(sums[slab], 2 * index, rows, 0, columns.x[0], columns.x[1]);
      mma<Type::kFp16>(sums[slab], 2 * index + 1, rows, 0, columns.x[2], columns.x[3]);
    }
  }
}

// Whether a product may stop before `channel`. Only wide tiles have enough padding to pay for the
// branch. It also keeps ptxas from putting off so many additions that their terms spill.
template <int kSize>
FA_DEVICE bool is_past(int channel, int channels) {
  const bool may_stop = kSize > 128 ? channel > 0 && channel % 64 == 0 : channel == 96;
  return may_stop && channel >= channels;
}

// The dot products of the held rows from `first_row` on with all the streamed rows.
template <Across kAcross, int kSlabs, int kRows, int kColumns, int kSize, int kThreads>
FA_DEVICE void multiply_rows(Fragment<kColumns> (&products)[kSlabs],
                             const SplitTile<kRows, kSize, kThreads>& held, int first_row,
                             const SplitTile<kColumns, kSize, kThreads>& streamed, int channels) {
  constexpr int kSteps = kSize / 16;
  const auto a = left<Over::kColumns>(held.parts, lane_index(), first_row);
  const auto b = right<Over::kColumns>(streamed.parts, lane_index());
  clear(products);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (is_past<kSize>(16 * step, channels)) break;
    SplitSquare rows[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) rows[slab] = {a(slab, step), a(slab, kSteps + step)};
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      add_product<kAcross == Across::kQueries>(products, i, rows,
                                               {b(i, step), b(i, kSteps + step)});
    }
  }
#pragma unroll
  for (int row = 0; row < 2 * kSlabs; ++row) {
    const float unit = held.units[first_row + fragment_row(row)];
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      float& x = products[row / 2].at(row % 2, i);
      x = unfused_product(x, unit * streamed.units[column_of(i)]);
    }
  }
}

// Multiplies each weight by its row of the tile's unit. A weight of 0 stays 0 even if that is NaN.
template <int kSlabs, int kColumns, int kSize, int kThreads>
FA_DEVICE void apply_units(Fragment<kColumns> (&weights)[kSlabs],
                           const SplitTile<kColumns, kSize, kThreads>& tile) {
  float units[kColumns / 4];
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) units[i] = tile.units[column_of(i)];
  static_assert(kColumns <= 2 * kLanes);
  const unsigned own = threadIdx.x % (kColumns / 2) * 2;
  if (any_lane(isnan(tile.units[own] + tile.units[own + 1]))) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      if (!isnan(units[i])) continue;
      units[i] = 1;
#pragma unroll
      for (int row = 0; row < 2 * kSlabs; ++row) {
        float& x = weights[row / 2].at(row % 2, i);
        if (x != 0) x = kNaN;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
#pragma unroll
    for (int row = 0; row < 2 * kSlabs; ++row) weights[row / 2].at(row % 2, i) *= units[i];
  }
}

// sums += weights * the tile's channels from `first_channel` on, of which `channels` are wanted. It
// spoils the weights. Tensor cores round towards zero, and over many
// steps that would add up. So they start from zero, and an ordinary addition does the rest.
template <int kSlabs, int kWidth, int kColumns, int kSize, int kThreads>
FA_DEVICE void add_weighted(Fragment<kWidth> (&sums)[kSlabs], Fragment<kColumns> (&weights)[kSlabs],
                            const SplitTile<kColumns, kSize, kThreads>& tile, int channels,
                            int first_channel = 0) {
  constexpr int kSteps = kColumns / 16;
  apply_units(weights, tile);
  SplitSquare a[kSteps][kSlabs];
  float units[kSlabs][2];
#pragma unroll
  for (int row = 0; row < 2 * kSlabs; ++row) {
    const int slab = row / 2;
    const int r = row % 2;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) largest = fmaxf(largest, fabsf(weights[slab].at(r, i)));
    const RowUnit unit = RowUnit::across<4>(largest);
    units[slab][r] = unit.size();
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
      const SplitPair pair =
          unit.split(weights[slab].at(r, 2 * group), weights[slab].at(r, 2 * group + 1));
      a[group / 2][slab].high.at(r, group % 2) = pair.high;
      a[group / 2][slab].low.at(r, group % 2) = pair.low;
    }
  }

  constexpr int kPiece = 32 / kSlabs;  // enough independent sums to hide the latency
  const auto b = right<Over::kRows>(tile.parts, lane_index(), first_channel);
#pragma unroll
  for (int first = 0; first < kWidth; first += kPiece) {
    if (is_past<kSize>(first, channels)) break;
    Fragment<kPiece> piece[kSlabs];
    clear(piece);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kPiece / 16; ++i) {
        add_product(piece, i, a[step],
                    {b(first / 16 + i, step), b((kSize + first) / 16 + i, step)});
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i) {
        float& sum = sums[slab].x[first / 2 + i];
        sum = fmaf(piece[slab].x[i], units[slab][i / 2 % 2], sum);
      }
    }
  }
}

// Writes `factor` times the first `channels` of the lane's row r.
template <int kSize>
FA_DEVICE void store_sums(Fragment<kSize>& sums, int r, float factor, float* row, int channels) {
#pragma unroll
  for (int i = 0; i < sums.kPerRow; i += 2) {
    if (4 * i >= channels) continue;
    *reinterpret_cast<float2*>(row + column_of(i)) = {sums.at(r, i) * factor,
                                                      sums.at(r, i + 1) * factor};
  }
}

}  // namespace flashattn::gpu::nvidia::fp32
