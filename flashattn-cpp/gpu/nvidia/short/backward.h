// The backward kernel for sequences of few keys. See docs/kernels/short.md.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/nvidia/short/cut.h"

namespace flashattn::gpu::nvidia {

inline constexpr int kMostShortWarps = 8;  // each with 16 keys
// Of the gradients, in a thread block. Wider heads take several blocks.
inline constexpr int kMostShortColumns = 128;

// The largest thread blocks that a multiprocessor's registers hold.
constexpr int short_backward_blocks(int head_size) {
  return head_size == 32 ? 3 : head_size == 64 ? 2 : 1;
}

// The build instantiates each size up to 256 in both 16-bit types.
template <Type kElementType, int kSize>
struct ShortBackwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr int kHeadSize = kSize;
  static constexpr int kColumns = lesser(kSize, kMostShortColumns);
  static constexpr int kBlocks = short_backward_blocks(kSize);
};

constexpr int short_warp_bytes(int head_size) {
  return 4 * 32 * head_size + greater(32 * head_size, 512 * kMostShortWarps) + 256;
}

struct ShortBackwardParams {
  Divisor key_heads;
  int group;
  ShortBackwardCut cut;
  int most_tokens;  // a sequence with more queries or keys is left to a later kernel
  Backward call;
};

template <class Config>
void launch_shortbackward(const Queue& queue, const ShortBackwardParams& params);

// With a ragged batch, `pays` has to keep to heads of 64, whose largest blocks fit every card.
BackwardKernel short_backward(bool (*pays)(const Queue& queue, const Backward& call));

}  // namespace flashattn::gpu::nvidia
