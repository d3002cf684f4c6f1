#include "gpu/nvidia/chunk/chunk.h"
#include "gpu/nvidia/gather/gather.h"
#include "gpu/nvidia/sm90/chunk/chunk.h"
#include "gpu/nvidia/sm90/kernels.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

constexpr int kBalanceRows = 240;
// TMA starts a box every 20 ns or so, which keeps up with the tensor cores only from here on.
constexpr int kLeastBoxRows = 8;
// What memory can deliver while the plan is made.
constexpr int kEarlyBytes = 16 << 20;

bool has_tiny_pages(const Attention& a) { return a.pages && a.pages.size % kLeastBoxRows != 0; }

template <Type kType, int kShape>
auto launcher_with(bool options) {
  return options ? launch_chunk<ChunkConfig<kType, kShape, true>>
                 : launch_chunk<ChunkConfig<kType, kShape, false>>;
}

template <int kShape = 0>
ChunkVariant choose_variant(const Queue& queue, const Attention& a) {
  if constexpr (kShape + 1 < kFirstNarrowedShape) {
    if (choose_forward_shape(a) != kShape) return choose_variant<kShape + 1>(queue, a);
  }
  constexpr ForwardShape kOwn = kForwardShapes[kShape];
  const bool options = has_chunk_options(a);
  return {a.q.type == Type::kFp16 ? launcher_with<Type::kFp16, kShape>(options)
                                  : launcher_with<Type::kBf16, kShape>(options),
          {kOwn.tile_rows(), kOwn.block_keys, queue.multiprocessors, kBalanceRows},
          kOwn.head_size,
          kOwn.value_size};
}

}  // namespace

ChunkParamsWithMaps with_maps(const ChunkParams& params) {
  const Attention& a = params.a;
  if (has_tiny_pages(a) || cache_map_obstacle(a)) return {params, {}, {}, 0, 0};
  const int box_rows = box_rows_of(a, params.shape.block_keys);
  const int box_bytes = 2 * box_rows * (a.head_size + a.value_size);
  // Where tensor cores bound the call, the plan would only wait behind those bytes.
  const bool streams =
      !shares_prefixes(a) && int64_t{a.mean_queries()} * a.group() <= params.shape.tile_rows;
  return {params, make_cache_map(a, a.k, a.head_size, box_rows),
          make_cache_map(a, a.v, a.value_size, box_rows), box_rows,
          streams ? kEarlyBytes / params.shape.workers / box_bytes : 0};
}

AttentionKernel chunk() {
  return chunks<choose_variant<>>("sm90 wgmma chunks", FLASHATTN_INSTRUCTIONS_WGMMA);
}

// Decoded in the same grid, a step's short sequences read memory while its long ones multiply.
AttentionKernel whole_step() {
  return ahead_of_decoding(chunk(), [](const Attention& a) {
    return shares_prefixes(a) || (!has_tiny_pages(a) && is_mixed_step(a));
  });
}

AttentionKernel gather() {
  return gathering<chunk, forward, wide_prompts, eight_bit>(
      [](const Attention& a) { return has_quantised_cache(a) || (has_tiny_pages(a) && !a.kept); });
}

}  // namespace flashattn::gpu::nvidia::sm90
