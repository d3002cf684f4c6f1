// Which calls the fp32 kernels take.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::nvidia::fp32 {

inline constexpr Features kFeatures =
    kBasicFeatures + Features{Feature::kFp32, Feature::kSoftcap, Feature::kAlibi,
                              Feature::kBias, Feature::kMask,    Feature::kRanges};

inline bool is_fp32(const Attention& a) { return a.q.type == Type::kFp32; }

// Why the rows of a call cannot be moved 16 bytes at a time.
inline Obstacle layout_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  return input_obstacle(a);
}

// Whether forward, with its one launch, is faster at a call that has few queries or few rows.
bool beats_decoding(const Queue& queue, const Attention& a);

}  // namespace flashattn::gpu::nvidia::fp32
