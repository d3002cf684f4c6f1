// The host's side of the mma.sync forward kernel.
#pragma once

#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm80/forward/config.h"

namespace flashattn::gpu::nvidia::sm80 {

inline bool holds_heads(const ForwardShape& shape, const Attention& a) {
  return a.head_size <= shape.head_size && a.value_size <= shape.value_size;
}

inline int resident_blocks(const Queue& queue, const ForwardShape& shape) {
  return blocks_that_fit(queue, shape.shared_bytes(), shape.blocks);
}

// With fewer warps on a multiprocessor, its tensor cores idle during every softmax.
inline bool fills_multiprocessor(const Queue& queue, const ForwardShape& shape) {
  return resident_blocks(queue, shape) * shape.warps >= 8;
}

struct ForwardParams {
  Attention a;
  Schedule schedule;  // with a block for every tile
  float scale_log2;
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

// Launches the HalfSumsConfig of `shape`, which is kShape or a later one.
template <int kShape = 0>
void launch_half_sums(const Queue& queue, const ForwardParams& params, int shape);

}  // namespace flashattn::gpu::nvidia::sm80
