#include <climits>

#include "gpu/nvidia/sm80/choice.h"
#include "gpu/nvidia/sm80/forward/forward.h"
#include "gpu/nvidia/sm80/kernels.h"

namespace flashattn::gpu::nvidia::sm80 {
namespace {

// Options and statistics rule out quick steps, and other head sizes have no such kernel.
bool sums_in_fp16(const Attention& a) {
  const int size = greater(a.head_size, a.value_size);
  return a.precision == Precision::kFp16 && a.q.type == Type::kFp16 && 32 < size && size <= 128 &&
         !a.is_featured() && a.row_max.data == nullptr;
}

int choose_shape(const Queue& queue, const Attention& a) {
  return first_shape(a, kForwardShapes, [&](const ForwardShape& shape) {
    return holds_heads(shape, a) &&
           (sums_in_fp16(a) ? has_half_sums(shape) : fills_multiprocessor(queue, shape));
  });
}

// Not persistent: each tile gets a thread block, and the GPU starts them in order.
SchedulePlan plan_schedule(const Attention& a, const ForwardShape& shape) {
  return {a, shape.tile_rows(), INT_MAX, shape.block_keys};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  const auto& [queue, a, features, queries] = task;
  return plan_schedule(a, kForwardShapes[choose_shape(queue, a)]).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  const ForwardShape& shape = kForwardShapes[choose_shape(task.queue, a)];
  describe(plan, ", %s, heads %d/%d, tile %dx%d%s%s, %d KiB", name_of(a.q.type), shape.head_size,
           shape.value_size, shape.tile_rows(), shape.block_keys,
           a.is_featured() ? ", featured" : "", sums_in_fp16(a) ? ", fp16 sums" : "",
           ceil_div(shape.shared_bytes(), 1024));
}

void run(const AttentionTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Attention& a = task.call;
  const int index = choose_shape(queue, a);
  const ForwardShape& shape = kForwardShapes[index];
  ForwardParams params{a, plan_schedule(a, shape).start(queue, a, workspace, task.queries.begin),
                       a.scale * kLog2E};
  // Sections (see order_tiles) are sized by resident thread blocks, not launched ones.
  params.schedule.tiling.section_tiles =
      may_slope(a) ? queue.multiprocessors * resident_blocks(queue, shape) : 1;
  if (sums_in_fp16(a)) return launch_half_sums(queue, params, index);
  with_config<ForwardConfig, kForwardShapeCount>(
      a, index, [&](auto config) { launch_forward<decltype(config)>(queue, params); });
}

}  // namespace

AttentionKernel forward() {
  return {
      .name = "sm80 mma.sync forward",
      .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
      .accepts = kBasicFeatures + kScoreFeatures +
                 Features{Feature::kPages, Feature::kDropout, Feature::kProbs, Feature::kRanges},
      .why_not = forward_obstacle,
      .skips_short_sequences = true,
      .workspace_bytes = workspace_bytes,
      .describe = describe_variant,
      .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm80
