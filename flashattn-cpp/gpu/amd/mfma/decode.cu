#include "gpu/amd/mfma/decode.cuh"
#include "gpu/amd/mfma/decode.h"
#include "gpu/device/launch.cuh"

namespace flashattn::gpu::amd {
namespace {

static_assert(kDecodeRows == kSide);

struct DecodeKernel {
  DecodeLauncher launch;
  int head_size;
  int resident_blocks;
  int shared_bytes;
};

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params) {
  const int blocks = ceil_div(params.split.slots * params.split.columns, kWaves);
  launch<decode_kernel<Config>>(queue, {blocks, kThreads}, params);
}

template <int kHeadSize>
DecodeKernel kernel_for(Type cache) {
  const auto launcher = [](auto config) { return launch_decode<decltype(config)>; };
  return {with_config<kHeadSize>(cache, launcher), kHeadSize, kDecodeBlocks<kHeadSize>,
          kWaves * sizeof(DecodeShared<kHeadSize>)};
}

DecodeKernel choose_kernel(const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  if (size <= 64) return kernel_for<64>(a.k.type);
  return size <= 128 ? kernel_for<128>(a.k.type) : kernel_for<256>(a.k.type);
}

Workers choose_workers(const Queue& queue, const Attention& a) {
  const int resident = queue.multiprocessors * choose_kernel(a).resident_blocks * kWaves;
  return {tile_group(a), kSide, tile_tokens(a), 1, kSide, 0, resident, kWaves};
}

}  // namespace

void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan) {
  const DecodeKernel kernel = choose_kernel(a);
  add_kernel(plan, split_workspace(a, choose_workers(queue, a), most_queries),
             "mfma decode, %s cache, heads %d, %d KiB", name_of(a.k.type), kernel.head_size,
             ceil_div(kernel.shared_bytes, 1024));
}

void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace) {
  run_split(queue, a, choose_workers(queue, a), most_queries, choose_kernel(a).launch, workspace);
}

}  // namespace flashattn::gpu::amd
