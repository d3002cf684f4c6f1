#include <climits>

#include "gpu/amd/mfma/forward.cuh"
#include "gpu/amd/mfma/kernels.h"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/decode/decode.h"

namespace flashattn::gpu::amd {
namespace {

struct ForwardShape {
  int head_size;
  int value_size;
  int resident_blocks;
  int shared_bytes;
  void (*launch)(const Queue&, int blocks, const ForwardParams&);
};

template <class Config>
void launch_forward(const Queue& queue, int blocks, const ForwardParams& params) {
  launch<forward_kernel<Config>>(queue, {blocks, kThreads}, params);
}

ForwardShape choose_shape(const Attention& a) {
  const auto shape = [](auto config) -> ForwardShape {
    using Chosen = decltype(config);
    return {Chosen::kHeadSize, Chosen::kValueSize, kForwardBlocks<Chosen>,
            sizeof(ForwardShared<Chosen>), launch_forward<Chosen>};
  };
  const int size = greater(a.head_size, a.value_size);
  if (size <= 64) return with_config<64>(a.k.type, shape);
  if (size <= 128) return with_config<128>(a.k.type, shape);
  if (size <= 192 && a.value_size <= 128) {
    if (a.k.type == Type::kFp16) return shape(Config<Type::kFp16, 192, 128>{});
    if (a.k.type == Type::kBf16) return shape(Config<Type::kBf16, 192, 128>{});
  }
  return with_config<256>(a.k.type, shape);
}

// Not persistent: one block per tile, which the hardware starts in order.
SchedulePlan plan_schedule(const Attention& a) { return {a, kForwardRows, INT_MAX, kForwardKeys}; }

uint64_t workspace_bytes(const AttentionTask& task) {
  return plan_schedule(task.call).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const ForwardShape shape = choose_shape(task.call);
  describe(plan, ", %s cache, heads %d/%d, tile %dx%d, %d KiB", name_of(task.call.k.type),
           shape.head_size, shape.value_size, kForwardRows, kForwardKeys,
           ceil_div(shape.shared_bytes, 1024));
}

void run(const AttentionTask& task, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  const ForwardShape shape = choose_shape(a);
  ForwardParams params{a, plan_schedule(a).start(queue, a, workspace, queries.begin), 0};
  // Sections (order_tiles) are sized by the resident blocks, not the launched ones.
  params.schedule.tiling.section_tiles =
      a.is_banded() ? queue.multiprocessors * shape.resident_blocks : 1;
  for (; params.first_position < params.schedule.blocks; params.first_position += kMostGridBlocks) {
    shape.launch(queue, lesser(params.schedule.blocks - params.first_position, kMostGridBlocks),
                 params);
  }
}

}  // namespace

AttentionKernel forward() {
  return {.name = "mfma forward",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MFMA},
          .accepts = kBasicFeatures + kScoreFeatures + kCacheFeatures +
                     Features{Feature::kDropout, Feature::kProbs},
          .why_not = cache_obstacle,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::amd
