// The MFMA kernels for latent attention. gpu/kernels/latent/latent.h plans and runs them.
#pragma once

#include "gpu/kernels/latent/latent.h"

namespace flashattn::gpu::amd {

// That for a worker of 16, 32 or 64 rows.
LatentKernel latent_kernel_for(const Attention& a, int rows);

}  // namespace flashattn::gpu::amd
