// How kernels report bad values that live in device memory.
#pragma once

#include "common/portability.h"

namespace flashattn {

enum class Fault : int32_t {
  kCuQ,
  kCuK,
  kQLen,
  kKLen,
  kPageTable,
  kCapacity,
  kPositions,
  kTooLong,  // for bias, mask, ranges, probs or blocks of scales
  kOffsets,  // these two are the quantiser's
  kLengths,
  kBlockLists,
  kOldKLen,
  kIndices,
  kParents,
  kKNew,  // these two are numbers that a cache cannot hold
  kVNew,
  kRanges,
  kCount
};

// Belongs to a stream, in memory that the host and the device can both reach. Each kind of fault
// has a word of its own, so that a plain store raises it.
struct Faults {
  // 1 + the number of a sequence that has the fault, or 0.
  volatile int32_t sequence[static_cast<int>(Fault::kCount)];

  FA_INLINE void raise(Fault fault, int b) { sequence[static_cast<int>(fault)] = b + 1; }
};

}  // namespace flashattn
