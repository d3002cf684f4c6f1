// The MFMA kernels for latent attention. gpu/latent/latent.h plans and runs them.
#pragma once

#include "gpu/latent/latent.h"

namespace flashattn::rocm {

// That for a worker of 16, 32 or 64 rows.
gpu::LatentKernel latent_kernel_for(const Attention& a, int rows);

}  // namespace flashattn::rocm
