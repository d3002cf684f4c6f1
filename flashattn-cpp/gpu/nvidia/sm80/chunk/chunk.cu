#include "gpu/nvidia/chunk/chunk.h"
#include "gpu/nvidia/gather/gather.h"
#include "gpu/nvidia/sm80/chunk/chunk.h"
#include "gpu/nvidia/sm80/kernels.h"

namespace flashattn::gpu::nvidia::sm80 {
namespace {

// A warp with one slab reads twice as much shared memory for each product.
constexpr int balance_rows(const ForwardShape& shape) { return shape.warp_rows > 16 ? 128 : 80; }

template <int kShape, bool kOptions>
ChunkVariant variant_of(const Queue& queue, const Attention& a) {
  constexpr ForwardShape kOwn = kForwardShapes[kShape];
  return {a.q.type == Type::kFp16 ? launch_chunk<ChunkConfig<Type::kFp16, kShape, kOptions>>
                                  : launch_chunk<ChunkConfig<Type::kBf16, kShape, kOptions>>,
          {kOwn.tile_rows(), kOwn.block_keys, queue.multiprocessors * resident_blocks(queue, kOwn),
           balance_rows(kOwn)},
          kOwn.head_size,
          kOwn.value_size,
          kOwn.shared_bytes()};
}

// The first shape that suits the call and the card. The last suits all.
template <int kShape = 0>
ChunkVariant first_suited(const Queue& queue, const Attention& a) {
  constexpr ForwardShape kOwn = kForwardShapes[kShape];
  const bool options = has_chunk_options(a);
  if constexpr (kShape + 1 < kForwardShapeCount) {
    if (!has_chunks(kOwn) || (options && !kOwn.has_featured) || !holds_heads(kOwn, a) ||
        !fills_multiprocessor(queue, kOwn)) {
      return first_suited<kShape + 1>(queue, a);
    }
  }
  if constexpr (kOwn.has_featured) {
    if (options) return variant_of<kShape, true>(queue, a);
  }
  if constexpr (has_chunks(kOwn)) return variant_of<kShape, false>(queue, a);
  return {};
}

ChunkVariant choose_variant(const Queue& queue, const Attention& a) {
  constexpr ForwardShape kShort = kForwardShapes[kShortTileShape];
  const ChunkVariant usual = first_suited(queue, a);
  // A ragged batch may hide a long sequence, but one that shares a prefix mostly decodes.
  const int queries = a.cu_q && shares_prefixes(a) ? ceil_div(a.q_tokens, a.batch) : a.q_tokens;
  const bool is_short = queries <= kShort.tile_rows() / a.group() && !a.batch_invariant &&
                        usual.head_size == kShort.head_size && !has_chunk_options(a) &&
                        fills_multiprocessor(queue, kShort);
  return is_short ? variant_of<kShortTileShape, false>(queue, a) : usual;
}

}  // namespace

AttentionKernel chunk() {
  return chunks<choose_variant>("sm80 mma.sync chunks", FLASHATTN_INSTRUCTIONS_MMA_SYNC);
}

AttentionKernel whole_step() { return ahead_of_decoding(chunk(), shares_prefixes); }

AttentionKernel gather() { return gathering<chunk, forward>(has_quantised_cache); }

}  // namespace flashattn::gpu::nvidia::sm80
