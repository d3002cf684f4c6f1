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

cuda::LatentKernel wide_latent(const Attention& a) {
  const auto choose =
      a.q.type == Type::kBf16 ? latent_launcher<Type::kBf16> : latent_launcher<Type::kFp16>;
  return {choose(a.k.type), "wgmma", kLatentKeys, kLatentSharedBytes, 1};
}

}  // namespace flashattn::sm90
