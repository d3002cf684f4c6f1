// NVIDIA's kernels for latent attention. docs/latent-kernels.md describes them.
#pragma once

#include "cuda/latent/config.h"
#include "cuda/runtime.h"
#include "gpu/latent/latent.h"

namespace flashattn::cuda {

// Gives a plug-in's kernel for 64 rows.
using WideLatent = LatentKernel (*)(const Attention& a);

template <class Config>
void launch_latent(const Queue& queue, const LatentParams& params);

// The mma.sync kernel for so many rows.
template <int kRows>
LatentKernel warp_latent(const Attention& a) {
  const auto describe = [](auto config) -> LatentKernel {
    using Config = decltype(config);
    return {launch_latent<Config>, "mma.sync", Config::kStepKeys, Config::kSharedBytes,
            Config::kBlocksPerMultiprocessor};
  };
  if (a.k.type == Type::kBf16) return describe(LatentConfig<Type::kBf16, kRows>{});
  if (a.k.type == Type::kFp16) return describe(LatentConfig<Type::kFp16, kRows>{});
  if (a.k.type == Type::kE4m3) return describe(LatentConfig<Type::kE4m3, kRows>{});
  return describe(LatentConfig<Type::kMla656, kRows>{});
}

}  // namespace flashattn::cuda
