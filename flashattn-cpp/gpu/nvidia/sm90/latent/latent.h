// The host's side of the wgmma kernels for latent attention.
#pragma once

#include "gpu/nvidia/latent/latent.h"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kLatentKeys = 64;  // of a step
inline constexpr int kLatentSharedBytes = 227 * 1024;

// Of the wide kernel, which takes up to 64 rows. gpu/nvidia/sm90/CMakeLists.txt builds both 16-bit
// types, with a cache of that type, of e4m3 and of mla656.
template <Type kQueryType, Type kCacheType>
struct LatentConfig {
  static constexpr Type kType = kQueryType;
  static constexpr Type kCache = kCacheType;
};

template <class Config>
void launch_latent(const Queue& queue, const LatentParams& params);

// The kernel for up to 16 rows over an e4m3 or mla656 cache.
LatentVariant narrow_latent(Type cache);

}  // namespace flashattn::gpu::nvidia::sm90
