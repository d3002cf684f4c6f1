// Which mma.sync kernel takes a latent call.
#pragma once

#include "cuda/latent/latent.h"

namespace flashattn::sm80 {

cuda::LatentKernel choose_latent(const Attention& a, int rows);

}  // namespace flashattn::sm80
