#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/latent/latent.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

template <Type kType>
DecodeLauncher latent_launcher(Type cache) {
  if (cache == Type::kE4m3) return launch_latent<LatentConfig<kType, Type::kE4m3>>;
  if (cache == Type::kMla656) return launch_latent<LatentConfig<kType, Type::kMla656>>;
  return launch_latent<LatentConfig<kType, kType>>;
}

LatentVariant choose_variant(const Attention& a, int rows) {
  // The wide kernel dequantises in shared memory, too slowly for a call that memory bounds.
  if (rows == 16 && is_quantised(a.k.type)) return narrow_latent(a.k.type);
  const auto choose =
      a.q.type == Type::kBf16 ? latent_launcher<Type::kBf16> : latent_launcher<Type::kFp16>;
  return {choose(a.k.type), kLatentKeys, kLatentSharedBytes, 1};
}

}  // namespace

AttentionKernel latent() {
  return latent_attention<choose_variant>("wgmma latent", FLASHATTN_INSTRUCTIONS_WGMMA,
                                          kBasicFeatures + kCacheFeatures + kLatentFeatures +
                                              Features{Feature::kSoftcap, Feature::kProbs});
}

}  // namespace flashattn::gpu::nvidia::sm90
