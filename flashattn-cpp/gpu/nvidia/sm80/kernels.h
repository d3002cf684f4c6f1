// The sm80 plug-in's own kernels, on mma.sync.
#pragma once

#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia::sm80 {

AttentionKernel forward();
AttentionKernel chunk();
AttentionKernel whole_step();  // chunks, for all sequences of a batch
AttentionKernel gather();
AttentionKernel latent();
BackwardKernel backward();
MatmulKernel softmax_matmul();

}  // namespace flashattn::gpu::nvidia::sm80
