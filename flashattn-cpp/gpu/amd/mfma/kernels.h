// The kernels of AMD GPUs.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::amd {

AttentionKernel forward();
AttentionKernel decode();
AttentionKernel latent();
AttentionKernel probabilities();

}  // namespace flashattn::gpu::amd
