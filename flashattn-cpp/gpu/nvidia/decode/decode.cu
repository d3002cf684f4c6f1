#include "gpu/nvidia/decode/decode.h"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kSlackSteps = 4;  // they cost about as much as merging a split tile

template <Type kCache>
DecodeLauncher launcher_of_size(int head_size) {
  if (head_size == 64) return launch_decode<DecodeConfig<kCache, 64>>;
  if (head_size == 128) return launch_decode<DecodeConfig<kCache, 128>>;
  return launch_decode<DecodeConfig<kCache, 256>>;
}

DecodeLauncher launcher(DecodeShape shape) {
  switch (shape.cache) {
    case Type::kBf16:
      return launcher_of_size<Type::kBf16>(shape.head_size);
    case Type::kFp16:
      return launcher_of_size<Type::kFp16>(shape.head_size);
    case Type::kUint4x2:
      return launcher_of_size<Type::kUint4x2>(shape.head_size);
    case Type::kE4m3:
      return launcher_of_size<Type::kE4m3>(shape.head_size);
    case Type::kE5m2:
      return launcher_of_size<Type::kE5m2>(shape.head_size);
    default:
      return launcher_of_size<Type::kUint8>(shape.head_size);
  }
}

DecodeShape choose_shape(const Attention& a) {
  int index = 0;
  while (greater(a.head_size, a.value_size) > kDecodeHeadSizes[index]) ++index;
  return {a.k.type, kDecodeHeadSizes[index]};
}

// How a shape's workers fill a multiprocessor.
struct Residency {
  int block_warps;
  int warps;
};

// Smaller blocks waste less of a small shared memory.
Residency choose_residency(const Queue& queue, DecodeShape shape) {
  const int most_warps = shape.blocks_per_multiprocessor() * kDecodeWarps;
  Residency best{};
  for (int each = kDecodeWarps; each > 0; each /= 2) {
    const int warps = each * blocks_that_fit(queue, each * shape.worker_bytes(), most_warps / each);
    if (warps > best.warps) best = {each, warps};
  }
  return best;
}

DecodeVariant choose_variant(const Queue& queue, const Attention& a) {
  const DecodeShape shape = choose_shape(a);
  const Residency residency = choose_residency(queue, shape);
  const Workers workers{tile_group(a),
                        kDecodeRows,
                        tile_tokens(a),
                        1,
                        shape.step_keys(),
                        kSlackSteps,
                        queue.multiprocessors * residency.warps,
                        residency.block_warps};
  return {launcher(shape), workers, shape.head_size, residency.block_warps * shape.worker_bytes()};
}

}  // namespace

AttentionKernel decode() {
  return decoding<choose_variant>(
      "mma.sync decode", FLASHATTN_INSTRUCTIONS_MMA_SYNC,
      kBasicFeatures + kScoreFeatures + kCacheFeatures + Feature::kProbs);
}

AttentionKernel decode_prompts() {
  AttentionKernel kernel = decode();
  kernel.wants = [](const Attention& a) {
    return is_quantised(a.k.type) || is_quantised(a.v.type);
  };
  kernel.most_queries = nullptr;
  return kernel;
}

}  // namespace flashattn::gpu::nvidia
