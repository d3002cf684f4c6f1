// Which mma.sync kernel takes a latent call.
#pragma once

#include "gpu/nvidia/latent/latent.h"

namespace flashattn::gpu::nvidia::sm80 {

LatentKernel choose_latent(const Attention& a, int rows);

}  // namespace flashattn::gpu::nvidia::sm80
