#include "gpu/amd/mfma/kernels.h"
#include "gpu/amd/mfma/latent.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/latent/latent.h"

namespace flashattn::gpu::amd {
namespace {

template <Type kType, int kSlabs>
void launch_latent(const Queue& queue, const LatentParams& params) {
  const Grid grid{params.split.slots * params.split.columns, kThreads};
  if (is_quantised(params.a.k.type)) {
    launch<latent_kernel<kType, true, kSlabs>>(queue, grid, params);
  } else {
    launch<latent_kernel<kType, false, kSlabs>>(queue, grid, params);
  }
}

template <int kSlabs>
LatentVariant variant_of(Type type) {
  return {
      type == Type::kBf16 ? launch_latent<Type::kBf16, kSlabs> : launch_latent<Type::kFp16, kSlabs>,
      kSide, sizeof(LatentShared<kSlabs>), kLatentBlocks<kSlabs>};
}

LatentVariant choose_variant(const Attention& a, int rows) {
  if (rows == kSide) return variant_of<1>(a.q.type);
  return rows == 2 * kSide ? variant_of<2>(a.q.type) : variant_of<4>(a.q.type);
}

}  // namespace

AttentionKernel latent() {
  return latent_attention<choose_variant>("mfma latent", FLASHATTN_INSTRUCTIONS_MFMA,
                                          kBasicFeatures + kCacheFeatures + kLatentFeatures +
                                              Features{Feature::kSoftcap, Feature::kProbs});
}

}  // namespace flashattn::gpu::amd
