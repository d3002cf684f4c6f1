// The host's side of chunks, for any main loop: which calls they take, and their launches.
#pragma once

#include "gpu/nvidia/chunk/plan.h"

namespace flashattn::gpu::nvidia {

inline constexpr Features kChunkFeatures =
    kBasicFeatures + kScoreFeatures - Feature::kBlocks +
    Features{Feature::kPages, Feature::kTree, Feature::kProbs, Feature::kRanges};

// Whether the call needs the main loop that has options.
inline bool has_chunk_options(const Attention& a) {
  return a.is_featured() || a.parents || a.row_max.data != nullptr;
}

Obstacle chunk_obstacle(const Attention& a);

// Whether decoding should keep to sequences of one tile, and leave longer ones to chunks.
bool chunks_relieve_decoding(const Attention& a);

bool chunks_pay(const Attention& a, ChunkShape shape);
int most_chunk_queries(const Attention& a);

// The instantiation of a plug-in's main loop that takes a call.
struct ChunkVariant {
  void (*launch)(const Queue& queue, const ChunkParams& params);
  ChunkShape shape;
  int head_size;
  int value_size;
  int shared_bytes = 0;  // if the plan is to name them
};

template <ChunkVariant (*kChoose)(const Queue&, const Attention&)>
AttentionKernel chunks(const char* name, int32_t instructions) {
  const auto pays = [](const Queue& queue, const Attention& a) {
    return chunks_pay(a, kChoose(queue, a).shape);
  };
  const auto workspace_bytes = [](const AttentionTask& task) {
    return ChunkCall(task, kChoose(task.queue, task.call).shape, nullptr).workspace_bytes;
  };
  const auto describe_variant = [](const AttentionTask& task, flashattn_plan& plan) {
    const ChunkVariant variant = kChoose(task.queue, task.call);
    describe(plan, ", %s, heads %d/%d, tile %dx%d%s", name_of(task.call.q.type), variant.head_size,
             variant.value_size, variant.shape.tile_rows, variant.shape.block_keys,
             has_chunk_options(task.call) ? ", featured" : "");
    if (variant.shared_bytes > 0) describe(plan, ", %d KiB", ceil_div(variant.shared_bytes, 1024));
  };
  const auto run = [](const AttentionTask& task, void* workspace) {
    const ChunkVariant variant = kChoose(task.queue, task.call);
    const ChunkCall call(task, variant.shape, workspace);
    launch_plan(task.queue, call.params);
    variant.launch(task.queue, call.params);
    launch_merge(task.queue, call.params);
  };
  return {.name = name,
          .id = {FLASHATTN_KERNEL_CHUNK, instructions},
          .accepts = kChunkFeatures,
          .pays = pays,
          .why_not = chunk_obstacle,
          .most_queries = most_chunk_queries,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

// Whether a ragged batch over a cache has so many queries that some sequences must be chunks or
// drafts, and enough keys for the plan to pay.
bool is_mixed_step(const Attention& a);

// The same kernel, to stand before decoding and take the shortest sequences too.
inline AttentionKernel ahead_of_decoding(AttentionKernel kernel, bool (*wants)(const Attention&)) {
  kernel.wants = wants;
  return kernel;
}

}  // namespace flashattn::gpu::nvidia
