// The host's side of latent attention. docs/latent-kernels.md describes the kernels.
#pragma once

#include "cuda/decode/split_call.h"
#include "cuda/latent/config.h"
#include "cuda/obstacle.h"

namespace flashattn::cuda {

// A block is one worker. The call's q_rotary is set whenever there are rotary channels.
using LatentParams = DecodeParams;

struct LatentKernel {
  DecodeLauncher launch;
  const char* instruction;
  int step_keys;
  int shared_bytes;
  int most_blocks;  // on a multiprocessor
};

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

// Whether no other tuned kernel could take the call.
inline bool needs_latent_kernel(const Attention& a) {
  return a.indices || a.q_rotary.data != nullptr ||
         (a.values_from_keys && a.head_size > kLargestTunedHead);
}

Obstacle latent_obstacle(const Attention& a);

void plan_latent(const Queue& queue, const Attention& a, WideLatent wide, flashattn_plan& plan);
void run_latent(const Queue& queue, const Attention& a, WideLatent wide, Workspace workspace);

}  // namespace flashattn::cuda
