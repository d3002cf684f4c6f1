// The steps of a softmax or a merge on a piece of one row, which lies along the lanes.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

// Reads scores times the sign of the scale, and pads them with minus infinity.
FA_INLINE void read_scores(Slice scores, float scale, int padded, float* to) {
  read_row(scores, to);
  for (int i = 0; scale < 0 && i < scores.count; ++i) to[i] = -to[i];
  for (int i = scores.count; i < padded; ++i) to[i] = -kInfinity;
}

inline PieceTotals weigh_piece(const Slice& scores, float scale, float* weights) {
  constexpr int kVectors = 4;
  constexpr int kStep = kVectors * kLanes;
  static_assert(kPieceStep % kStep == 0);
  const int padded = round_up(scores.count, kStep);
  read_scores(scores, scale, padded, weights);

  Floats x[kVectors];
  for (Floats& vector : x) vector = broadcast(-kInfinity);
  for (const float* at = weights; at != weights + padded; at += kStep) {
    FA_UNROLL
    for (ptrdiff_t v = 0; v < kVectors; ++v) x[v] = maximum(load<Floats>(at + v * kLanes), x[v]);
  }
  const Floats lane_max = maximum(maximum(x[0], x[1]), maximum(x[2], x[3]));
  PieceTotals totals{-kInfinity, 0};
  for (int lane = 0; lane < kLanes; ++lane)
    totals.row_max = greater(totals.row_max, lane_max[lane]);

  const float safe_max = totals.row_max == -kInfinity ? 0 : totals.row_max;
  const float scale_log2 = exponent_factor(__builtin_fabsf(scale));
  Floats sum{};
  for (float* at = weights; at != weights + padded; at += kStep) {
    FA_UNROLL
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      x[v] = (load<Floats>(at + v * kLanes) - safe_max) * scale_log2;
    }
    powers_of_two(x);
    sum += (x[0] + x[1]) + (x[2] + x[3]);
    FA_UNROLL
    for (ptrdiff_t v = 0; v < kVectors; ++v) store(at + v * kLanes, x[v]);
  }
  for (int lane = 0; lane < kLanes; ++lane) totals.row_sum += sum[lane];
  return totals;
}

inline void write_scaled(const Slice& to, float* from, float factor) {
  for (int i = 0; i < to.count; i += kLanes) store(from + i, load<Floats>(from + i) * factor);
  write_row(to, from);
}

inline void add_scaled(float* sums, const float* from, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) {
    store(sums + i,
          multiply_add(load<Floats>(from + i), broadcast(factor), load<Floats>(sums + i)));
  }
}

}  // namespace flashattn::cpu::FA_TARGET
