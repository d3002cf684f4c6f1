// Summaries as tensor-core operands: each number is the sum of two terms of q's type.
//
// A step's 32 blocks lie in the order in which a warp reads them, 16 bytes to a lane: by span of 32
// channels, term, group of 8 columns, and lane. Lane l has the 8 channels from 8 * (l % 4) on of
// column l / 4, and it reads the same 8 of q. Columns are so ordered that the lanes with the same
// l % 4 get the scores of the 8 blocks from 8 * (l % 4) on.
#pragma once

#include "gpu/kernels/selection/work.h"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

inline constexpr int kSpanChannels = 32;
inline constexpr int kTerms = 2;
inline constexpr int kGroups = kStepBlocks / 8;

FA_INLINE constexpr int step_chunks(int size) {
  return size / kSpanChannels * kTerms * kGroups * kLanes;
}

FA_DEVICE int chunk_index(int span, int term, int group, int lane) {
  return ((span * kTerms + term) * kGroups + group) * kLanes + lane;
}

FA_DEVICE int block_in_step(int group, int column) {
  return column / 2 * 8 + 2 * group + column % 2;
}

FA_DEVICE uint4* packed_step(const SelectWork& work, int b, const Sequence& s, int key_head,
                             int step) {
  return work.packed + ((work.first_step(b, s) + step) * work.a.k_heads + key_head) *
                           step_chunks(work.packed_size);
}

// Takes the leading term off a number, and returns its bits. A finite number stays finite.
template <Type kType>
FA_DEVICE uint32_t take_term(float& x) {
  constexpr float kLargest = kType == Type::kBf16 ? 0x1.FEp127F : 65504.0F;
  const bool finite = fabsf(x) < kInfinity;
  const uint32_t bits = pack<kType>(finite ? clamped(x, -kLargest, kLargest) : x, 0);
  x = finite ? x - unpack<kType>(bits) : 0.0F;
  return bits;
}

// A block of kGroups warps packs a step. What does not exist is 0.
template <Type kType>
FA_DEVICE void pack_step(const SelectWork& work, int b, const Sequence& s, int key_head, int step) {
  const int lane = lane_index();
  const int group = warp_index();
  const int block = step * kStepBlocks + block_in_step(group, lane / 4);
  const float* summary =
      block < work.candidates(s, s.q_len - 1) ? work.summary(b, s, block, key_head) : nullptr;
  uint4* chunks = packed_step(work, b, s, key_head, step);
  for (int span = 0; span < work.packed_size / kSpanChannels; ++span) {
    const int first = span * kSpanChannels + lane % 4 * 8;
    float x[8] = {};
    if (summary != nullptr && first < work.a.head_size) {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = summary[(first + i) * work.summaries.rows.channel_stride];
    }
    const auto pair = [&](int i) {
      return take_term<kType>(x[i]) | take_term<kType>(x[i + 1]) << 16;
    };
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      chunks[chunk_index(span, term, group, lane)] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

}  // namespace flashattn::gpu::nvidia
