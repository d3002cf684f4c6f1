// Matrix products in fp32 without tensor cores. A block holds 32 rows, and takes columns and
// channels a "span" of 64 at a time. Each warp owns four rows, and its lanes divide the columns.
#pragma once

#include "common/sequence.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu::general {

inline constexpr int kThreads = 8 * kLanes;
inline constexpr int kOwnRows = 4;  // of a warp
inline constexpr int kRows = kOwnRows * kThreads / kLanes;
inline constexpr int kSpan = 64;
inline constexpr int kLaneSpan = kSpan / kLanes;
inline constexpr int kBlocksPerMultiprocessor = 2;

// Kernels are built for heads of up to this many spans.
inline constexpr int kFewSpans = 2;
inline constexpr int kMostSpans = kMaxHeadSize / kSpan;

// A lane's part of a kRows x kSpan tile: [r][c] is at own_row(r) and own_column(c).
using ThreadTile = float[kOwnRows][kLaneSpan];

FA_DEVICE int own_row(int r) { return static_cast<int>(thread_index()) / kLanes * kOwnRows + r; }
FA_DEVICE int own_column(int c) { return c * kLanes + static_cast<int>(threadIdx.x) % kLanes; }

FA_DEVICE void add(ThreadTile& sum, const ThreadTile& part) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneSpan; ++c) sum[r][c] += part[r][c];
  }
}

// Some tokens of one head of a tensor that is neither paged nor quantised.
struct Tokens {
  const Rows& tensor;
  int64_t origin;
  int count;
  int channels;

  FA_DEVICE Tokens(const Rows& t, int b, int first, int count, int head, int channels)
      : tensor(t), origin(t.offset(b, first, head)), count(count), channels(channels) {}

  FA_DEVICE float read(int token, int channel) const {
    return load_float(tensor.data, tensor.type, index(token, channel));
  }

  // Writes finish(x) for the lane's elements x in row r, as far as they exist.
  template <int kSpans, class Finish>
  FA_DEVICE void write(const ThreadTile (&sums)[kSpans], int r, const Finish& finish) const {
    if (own_row(r) >= count) return;
#pragma unroll
    for (int c = 0; c < kSpans * kLaneSpan; ++c) {
      if (own_column(c) >= channels) break;
      store_float(tensor.data, tensor.type, index(own_row(r), own_column(c)),
                  finish(sums[c / kLaneSpan][r][c % kLaneSpan]));
    }
  }

 private:
  FA_DEVICE int64_t index(int token, int channel) const {
    return origin + token * tensor.token_stride + channel * tensor.channel_stride;
  }
};

// Two operand tiles in shared memory; the whole block makes each call. Operands are Tokens or like
// them, and count as 0 past their ends.
class Panels {
 public:
  // sum += rows * columns^T
  template <class Left, class Right>
  FA_DEVICE void add_products(ThreadTile& sum, const Left& rows, const Right& columns) {
    for (int channel = 0; channel < rows.channels; channel += kSpan) {
      load<false>(left_, rows, channel);
      load<false>(right_, columns, channel);
      ThreadTile product = {};
      multiply(product);
      add(sum, product);
    }
  }

  // sums += weights * columns
  template <int kSpans, class Right>
  FA_DEVICE void add_weighted(ThreadTile (&sums)[kSpans], const ThreadTile& weights,
                              const Right& columns) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) left_[own_row(r)][own_column(c)] = weights[r][c];
    }
    // With many spans unrolled, their addresses would take more registers than there are.
    constexpr int kUnrolled = kSpans <= kFewSpans ? kSpans : 1;
#pragma unroll kUnrolled
    for (int span = 0; span < kSpans; ++span) {
      if (span * kSpan >= columns.channels) break;
      load<true>(right_, columns, span * kSpan);
      ThreadTile product = {};
      multiply(product);
#pragma unroll
      for (int i = 0; i < kSpans; ++i) {
        if (i == span) add(sums[i], product);
      }
    }
  }

 private:
  // The padding puts the rows that neighbouring lanes read into different banks.
  template <int kHeight>
  using Panel = float[kHeight][kSpan + 4];

  template <bool kTransposed, int kHeight, class Source>
  FA_DEVICE static void load(Panel<kHeight>& panel, const Source& source, int first_channel) {
    const int column = static_cast<int>(threadIdx.x) % kSpan;
    const int channel = first_channel + column;
#pragma unroll 2
    for (int row = static_cast<int>(threadIdx.x) / kSpan; row < kHeight; row += kThreads / kSpan) {
      const bool exists = row < source.count && channel < source.channels;
      (kTransposed ? panel[column][row] : panel[row][column]) =
          exists ? source.read(row, channel) : 0.0F;
    }
  }

  // part += left * right^T, between barriers that separate it from the loads before and after.
  FA_DEVICE void multiply(ThreadTile& part) const {
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < kSpan; i += 4) {
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const auto y = *reinterpret_cast<const float4*>(&right_[own_column(c)][i]);
#pragma unroll
        for (int r = 0; r < kOwnRows; ++r) {
          const auto x = *reinterpret_cast<const float4*>(&left_[own_row(r)][i]);
          part[r][c] = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, part[r][c]))));
        }
      }
    }
    __syncthreads();
  }

  alignas(16) Panel<kRows> left_;
  alignas(16) Panel<kSpan> right_;
};

}  // namespace flashattn::gpu::general
