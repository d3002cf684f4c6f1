#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/sm80/backward/backward.h"
#include "gpu/nvidia/sm80/choice.h"
#include "gpu/nvidia/sm80/kernels.h"

namespace flashattn::gpu::nvidia::sm80 {
namespace {

int choose_shape(const Queue& queue, const Attention& a) {
  return first_shape(a, kBackwardShapes, [&](const BackwardShape& shape) {
    return greater(a.head_size, a.value_size) <= shape.head_size &&
           shape.shared_bytes() <= queue.block_shared_bytes;
  });
}

BackwardPlan plan_work(const Queue& queue, const Backward& call, const BackwardShape& shape) {
  const int blocks = blocks_that_fit(queue, shape.shared_bytes(), shape.blocks);
  return {call,
          {shape.tile_keys, shape.block_queries, shape.head_size, shape.head_size,
           blocks * queue.multiprocessors}};
}

Obstacle why_not(const Backward& call) {
  if (const Obstacle obstacle = backward_obstacle(call)) return obstacle;
  return input_obstacle(call.a);
}

uint64_t workspace_bytes(const BackwardTask& task) {
  const auto& [queue, call, features, queries] = task;
  return plan_work(queue, call, kBackwardShapes[choose_shape(queue, call.a)]).workspace_bytes();
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  const auto& [queue, call, features, queries] = task;
  const BackwardShape& shape = kBackwardShapes[choose_shape(queue, call.a)];
  describe(plan, ", %s, heads %d, tile %dx%d%s%s, %d KiB", name_of(call.a.q.type), shape.head_size,
           shape.block_queries, shape.tile_keys, call.a.is_featured() ? ", featured" : "",
           call.deterministic ? ", deterministic" : "", ceil_div(shape.shared_bytes(), 1024));
}

void run(const BackwardTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Backward& call = task.call;
  const int index = choose_shape(queue, call.a);
  const BackwardParams work =
      plan_work(queue, call, kBackwardShapes[index]).start(queue, workspace, complete_row_terms);
  with_config<BackwardConfig, kBackwardShapeCount>(
      call.a, index, [&](auto config) { launch_backward<decltype(config)>(queue, work); });
}

}  // namespace

BackwardKernel backward() {
  return {.name = "sm80 mma.sync backward",
          .id = {FLASHATTN_KERNEL_BACKWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kBasicFeatures + kScoreFeatures +
                     Features{Feature::kDropout, Feature::kDeterministic, Feature::kRanges,
                              Feature::kBiasGradient},
          .why_not = why_not,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm80
