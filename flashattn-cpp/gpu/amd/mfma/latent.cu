#include "gpu/amd/mfma/latent.cuh"
#include "gpu/amd/mfma/latent.h"
#include "gpu/device/launch.cuh"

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
LatentKernel describe(Type type) {
  return {
      type == Type::kBf16 ? launch_latent<Type::kBf16, kSlabs> : launch_latent<Type::kFp16, kSlabs>,
      "mfma", kSide, sizeof(LatentShared<kSlabs>), kLatentBlocks<kSlabs>};
}

}  // namespace

LatentKernel latent_kernel_for(const Attention& a, int rows) {
  if (rows == kSide) return describe<1>(a.q.type);
  return rows == 2 * kSide ? describe<2>(a.q.type) : describe<4>(a.q.type);
}

}  // namespace flashattn::gpu::amd
