// Small kernels, each with one mistake that the emulator must find.
#pragma once

#include "common/backend.h"
#include "gpu/device/grid.h"

namespace flashattn::test {

enum class Mistake {
  kNone,
  kReadPastGlobal,
  kWriteBeforeGlobal,
  kMisaligned,
  kPastStaticLds,
  kPastDynamicLds,
  kNoBarrierBeforeRead,
  kNoBarrierBeforeWrite,
  kUnwrittenLds,
  kDivergentShuffle,
  kDivergentBarrier,
  kDivisionByZero,
  kEndless
};

inline constexpr int kFaultyThreads = 128;
inline constexpr int kFaultyLdsBytes = kFaultyThreads * sizeof(int);

// Without a mistake it reverses kFaultyThreads numbers, in a block with kFaultyLdsBytes.
void launch_reversal(const Queue& queue, gpu::Grid grid, Mistake mistake, int* numbers);

// d += a b, for 16 x 16 matrices that lie row by row.
void launch_product(const Queue& queue, Type type, const float* a, const float* b, float* d);

}  // namespace flashattn::test
