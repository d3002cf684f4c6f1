#include "sm90/latent/latent.h"

namespace flashattn::sm90 {
namespace {

template <Type kType>
cuda::DecodeLauncher latent_launcher(Type cache) {
  if (cache == Type::kE4m3) return launch_latent<LatentConfig<kType, Type::kE4m3>>;
  if (cache == Type::kMla656) return launch_latent<LatentConfig<kType, Type::kMla656>>;
  return launch_latent<LatentConfig<kType, kType>>;
}

}  // namespace

cuda::LatentKernel choose_latent(const Attention& a, int rows) {
  // Widening in shared memory does not keep up with the memory, and mma.sync does not need it.
  if (rows == 16 && a.k.type == Type::kE4m3) return cuda::warp_latent<Type::kE4m3, 16>();
  if (rows == 16 && a.k.type == Type::kMla656) return cuda::warp_latent<Type::kMla656, 16>();
  const auto choose =
      a.q.type == Type::kBf16 ? latent_launcher<Type::kBf16> : latent_launcher<Type::kFp16>;
  return {choose(a.k.type), "wgmma", kLatentKeys, kLatentSharedBytes, 1};
}

}  // namespace flashattn::sm90
