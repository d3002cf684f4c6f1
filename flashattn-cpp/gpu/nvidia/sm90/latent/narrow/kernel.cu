// The narrow wgmma kernel for latent attention: up to 16 rows over an e4m3 or mla656 cache.
#include "gpu/nvidia/sm90/latent/narrow/loader.cuh"
#include "gpu/nvidia/sm90/latent/narrow/scorer.cuh"
#include "gpu/nvidia/sm90/latent/narrow/summer.cuh"
#include "gpu/nvidia/sm90/latent/narrow/weigher.cuh"
#include "gpu/nvidia/sm90/set_up.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace narrow {

// The first warp of each role.
constexpr int kSummers = kTeamWarps;
constexpr int kLoaders = kSummers + kTeamWarps;
constexpr int kSearcher = kLoaders + kTeamWarps;
constexpr int kWeighers = kSearcher + 1;

template <Type kCache>
constexpr int kThreads = (kWeighers + Shared<kCache>::kWeighers) * kLanes;

template <Type kCache>
__global__ void __launch_bounds__(kThreads<kCache>, 1)
    latent_kernel(const __grid_constant__ LatentParams params) {
  auto& shared = set_up<Shared<kCache>>([](auto& fresh) { fresh.init(); },
                                        [&] { prefetch_parameters(params); });

  const int warp = warp_index();
  if (warp < kSummers) {
    Scorer<kCache>(params.a, shared).run();
  } else if (warp < kLoaders) {
    shared.template for_each_job<true>([&](const LatentJob& job, uint32_t first, int steps) {
      Summer<kCache>(params, shared, job).run(first, steps);
    });
  } else if (warp < kSearcher) {
    Loader<kCache>(params.a, shared).run();
  } else if (warp == kSearcher) {
    find_jobs(params, shared);
  } else {
    shared.for_each_job([&](const LatentJob& job, uint32_t first, int steps) {
      Weigher<kCache>(params, shared, job).run(first, steps);
    });
  }
}

template <Type kCache>
LatentVariant variant_of() {
  const auto launch = [](const Queue& queue, const LatentParams& params) {
    launch_with<latent_kernel<kCache>, Shared<kCache>>(
        queue, params.split.slots * params.split.columns, kThreads<kCache>, params);
  };
  return {launch, kLatentKeys, sizeof(Shared<kCache>), 1};
}

}  // namespace narrow

LatentVariant narrow_latent(Type cache) {
  return cache == Type::kE4m3 ? narrow::variant_of<Type::kE4m3>()
                              : narrow::variant_of<Type::kMla656>();
}

}  // namespace flashattn::gpu::nvidia::sm90
