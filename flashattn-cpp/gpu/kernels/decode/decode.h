// Decoding's host side for any vendor: which calls it takes, and how GQA heads pack into tiles.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/decode/split_call.h"

namespace flashattn::gpu {

inline constexpr int kDecodeRows = 16;  // of a tile

// How many heads and tokens pack into a tile. All its rows read the same key head and keep the same
// blocks of it.
int tile_group(const Attention& a);
int tile_tokens(const Attention& a);

// Why decoding cannot read these tensors, whatever the options.
Obstacle cache_obstacle(const Attention& a);

bool may_have_few_queries(const Attention& a);

// A sequence with up to this many queries is faster decoded than in the forward kernel. It is
// kMaxTokens if no sequence has more.
int most_decoded_queries(const Attention& a);

// The instantiation of a vendor's decoding kernel that takes a call.
struct DecodeVariant {
  DecodeLauncher launch;
  Workers workers;
  int head_size;
  int shared_bytes;
};

template <DecodeVariant (*kChoose)(const Queue&, const Attention&)>
AttentionKernel decoding(const char* name, int32_t instructions, Features accepts) {
  const auto workspace_bytes = [](const AttentionTask& task) {
    return split_workspace(task.call, kChoose(task.queue, task.call).workers, task.queries.end - 1);
  };
  const auto describe_variant = [](const AttentionTask& task, flashattn_plan& plan) {
    const DecodeVariant variant = kChoose(task.queue, task.call);
    describe(plan, ", %s cache, heads %d, %d KiB", name_of(task.call.k.type), variant.head_size,
             ceil_div(variant.shared_bytes, 1024));
  };
  const auto run = [](const AttentionTask& task, void* workspace) {
    const DecodeVariant variant = kChoose(task.queue, task.call);
    run_split(task.queue, task.call, variant.workers, task.queries.end - 1, variant.launch,
              workspace);
  };
  return {.name = name,
          .id = {FLASHATTN_KERNEL_DECODE, instructions},
          .accepts = accepts,
          .wants = may_have_few_queries,
          .why_not = cache_obstacle,
          .most_queries = most_decoded_queries,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu
