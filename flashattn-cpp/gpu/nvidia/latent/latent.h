// NVIDIA's kernels for latent attention (MLA). See docs/kernels/latent.md.
#pragma once

#include "gpu/kernels/latent/latent.h"
#include "gpu/nvidia/latent/config.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

template <class Config>
void launch_latent(const Queue& queue, const LatentParams& params);

// The mma.sync kernel.
template <Type kCache, int kRows>
LatentVariant warp_latent() {
  using Config = LatentConfig<kCache, kRows>;
  return {launch_latent<Config>, Config::kStepKeys, Config::kSharedBytes,
          Config::kBlocksPerMultiprocessor};
}

}  // namespace flashattn::gpu::nvidia
