// Which instantiation of the mma.sync kernel takes a latent call.
#include "gpu/nvidia/latent/latent.h"
#include "gpu/nvidia/sm80/kernels.h"

namespace flashattn::gpu::nvidia::sm80 {
namespace {

template <Type kCache>
LatentVariant of_rows(int rows) {
  if (rows == 16) return warp_latent<kCache, 16>();
  return rows == 32 ? warp_latent<kCache, 32>() : warp_latent<kCache, 64>();
}

LatentVariant choose_variant(const Attention& a, int rows) {
  if (a.k.type == Type::kBf16) return of_rows<Type::kBf16>(rows);
  if (a.k.type == Type::kFp16) return of_rows<Type::kFp16>(rows);
  return a.k.type == Type::kE4m3 ? of_rows<Type::kE4m3>(rows) : of_rows<Type::kMla656>(rows);
}

}  // namespace

AttentionKernel latent() {
  return latent_attention<choose_variant>("mma.sync latent", FLASHATTN_INSTRUCTIONS_MMA_SYNC,
                                          kBasicFeatures + kCacheFeatures + kLatentFeatures +
                                              Features{Feature::kSoftcap, Feature::kProbs});
}

}  // namespace flashattn::gpu::nvidia::sm80
