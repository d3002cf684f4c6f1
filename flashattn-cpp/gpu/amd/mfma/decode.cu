#include "gpu/amd/mfma/decode.cuh"
#include "gpu/amd/mfma/kernels.h"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/decode/decode.h"

namespace flashattn::gpu::amd {
namespace {

static_assert(kDecodeRows == kSide);

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params) {
  const int blocks = ceil_div(params.split.slots * params.split.columns, kWaves);
  launch<decode_kernel<Config>>(queue, {blocks, kThreads}, params);
}

template <int kHeadSize>
DecodeVariant variant_of_size(const Queue& queue, const Attention& a) {
  const auto launcher = [](auto config) { return launch_decode<decltype(config)>; };
  const int resident = queue.multiprocessors * kDecodeBlocks<kHeadSize> * kWaves;
  return {with_config<kHeadSize>(a.k.type, launcher),
          {tile_group(a), kSide, tile_tokens(a), 1, kSide, 0, resident, kWaves},
          kHeadSize,
          kWaves * sizeof(DecodeShared<kHeadSize>)};
}

DecodeVariant choose_variant(const Queue& queue, const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  if (size <= 64) return variant_of_size<64>(queue, a);
  return size <= 128 ? variant_of_size<128>(queue, a) : variant_of_size<256>(queue, a);
}

}  // namespace

AttentionKernel decode() {
  return decoding<choose_variant>(
      "mfma decode", FLASHATTN_INSTRUCTIONS_MFMA,
      kBasicFeatures + kScoreFeatures + kCacheFeatures + Feature::kProbs);
}

}  // namespace flashattn::gpu::amd
