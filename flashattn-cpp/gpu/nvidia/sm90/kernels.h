// The sm90 plug-in's own kernels, on wgmma.
#pragma once

#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia::sm90 {

AttentionKernel forward();
AttentionKernel chunk();
AttentionKernel whole_step();  // chunks, for all sequences of a batch
AttentionKernel gather();
AttentionKernel eight_bit();
AttentionKernel quantize_for_precision();
AttentionKernel latent();
AttentionKernel wide_prompts();
BackwardKernel backward();
MatmulKernel softmax_matmul();

// Copy a bias that several heads or sequences share, so that TMA can load it.
AttentionKernel align_bias();
BackwardKernel align_bias_backward();

// The mma.sync kernels for short sequences, where they are faster.
AttentionKernel small_calls();
BackwardKernel few_keys_backward();

}  // namespace flashattn::gpu::nvidia::sm90
