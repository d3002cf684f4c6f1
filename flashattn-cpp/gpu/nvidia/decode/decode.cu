#include "gpu/nvidia/chunk/chunk.h"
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

// Where chunks can take the others, it keeps to the sequences that read each key once: those whose
// rows fit one tile.
int queries_beside_chunks(const Attention& a) { return kDecodeRows / a.group(); }

bool wants(const Attention& a) {
  if (!may_have_few_queries(a)) return false;
  const int few = queries_beside_chunks(a);
  return a.q_tokens <= few || (few > 0 && a.may_have_few_queries(few)) ||
         !chunks_relieve_decoding(a);
}

int most_queries(const Attention& a) {
  const int few = queries_beside_chunks(a);
  if (a.q_tokens <= few) return kMaxTokens;
  return chunks_relieve_decoding(a) ? few : most_decoded_queries(a);
}

}  // namespace

AttentionKernel decode() {
  AttentionKernel kernel =
      decoding<choose_variant>("mma.sync decode", FLASHATTN_INSTRUCTIONS_MMA_SYNC,
                               kBasicFeatures + kScoreFeatures + kCacheFeatures +
                                   Features{Feature::kProbs, Feature::kRanges});
  kernel.wants = wants;
  kernel.most_queries = most_queries;
  return kernel;
}

AttentionKernel decode_prompts() {
  AttentionKernel kernel = decode();
  kernel.wants = has_quantised_cache;
  kernel.most_queries = nullptr;
  return kernel;
}

}  // namespace flashattn::gpu::nvidia
