// A validated call of the quantiser, and the arithmetic that all back ends share.
#pragma once

#include "common/sequence.h"

namespace flashattn {

// Back ends get no call with a batch of 0.
struct Quantize {
  Rows input, codes;
  Ints offsets, lengths;
  Rows scales;  // fp32, indexed by (sequence, block, head, channel)
  Rows means;   // optional; likewise, with one block
  int batch;
  int tokens;  // the extent of the token axis
  int heads;
  int channels;
  int block;  // the tokens that share a scale; 0 if whole sequences do
  // The extents of `scales`. Numbers share a scale along an axis of 1.
  int scale_batch;
  int scale_blocks;
  int scale_heads;
  int scale_channels;
  Faults* faults;
};

// The tokens of sequence b. Bad lengths raise a fault and count as 0.
FA_INLINE Range read_tokens(const Quantize& z, int b) {
  const Range tokens = z.lengths
                           ? checked_prefix(z.lengths, b, z.tokens, z.faults, Fault::kLengths)
                           : checked_tokens(z.offsets, b, z.tokens, z.faults, Fault::kOffsets);
  if (z.block == 0 || tokens.size() <= int64_t{z.block} * z.scale_blocks) return tokens;
  z.faults->raise(Fault::kTooLong, b);
  return {0, 0};
}

// The scale for an amax of `largest`. It is never subnormal, so its reciprocal is finite. fp8 codes
// hold NaN themselves, so `largest` ignores it. For int8, NaN counts as infinity, and either makes
// the scale NaN.
FA_INLINE float scale_for(Type codes, float largest) {
  constexpr float kLeastNormal = 0x1p-126F;
  if (codes == Type::kInt8 && !is_finite(largest)) return kNaN;
  return largest < kLeastNormal ? 1 : greater(largest / highest_of(codes), kLeastNormal);
}

// An element of `scales` or `means`.
FA_INLINE float& factor_of(const Rows& t, int b, int block, int head, int channel) {
  return static_cast<float*>(t.data)[t.offset(b, block, head) + channel * t.channel_stride];
}

}  // namespace flashattn
