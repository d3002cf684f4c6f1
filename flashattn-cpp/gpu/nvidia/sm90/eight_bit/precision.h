// How the call that `precision` int8 and fp8 leave to the 8-bit kernel differs from a caller's.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

// Its q still has 16 bits, its keys are centred and rotated, and v's memory holds TransposedValues.
FA_INLINE bool is_from_precision(const Attention& a) { return a.key_means.data != nullptr; }

// The rotation multiplies each 16 channels by kRotationGain times an orthogonal matrix: fixed
// signs, then Hadamard's. Doing so to both q and k keeps their products, and spreads the few large
// channels that models have.
inline constexpr int kRotatedChannels = 16;
inline constexpr float kRotationGain = 4;
inline constexpr unsigned kRotationSigns = 0x93C5;

// What to add to a sequence's key before asking for its scale. A caller's scales have room for the
// longest sequence in each; those of `precision` follow the tokens instead, since the host does not
// know the longest.
FA_INLINE int key_scale_origin(const Attention& a, int k_start) {
  return is_from_precision(a) ? k_start / a.k_scales.block * a.k_scales.block : 0;
}

}  // namespace flashattn::gpu::nvidia::sm90
