#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/sm80/backward/backward.h"
#include "gpu/nvidia/sm80/choice.h"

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

}  // namespace

Obstacle backward_obstacle(const Backward& call) {
  if (const Obstacle obstacle = gpu::backward_obstacle(call)) return obstacle;
  return input_obstacle(call.a);
}

void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan) {
  const BackwardShape& shape = kBackwardShapes[choose_shape(queue, call.a)];
  add_kernel(plan, plan_work(queue, call, shape).workspace_bytes(),
             "sm80 mma.sync backward, %s, heads %d, tile %dx%d%s%s, %d KiB", name_of(call.a.q.type),
             shape.head_size, shape.block_queries, shape.tile_keys,
             call.a.is_featured() ? ", featured" : "", call.deterministic ? ", deterministic" : "",
             ceil_div(shape.shared_bytes(), 1024));
}

void run_backward(const Queue& queue, const Backward& call, Workspace workspace) {
  const int index = choose_shape(queue, call.a);
  const BackwardParams work =
      plan_work(queue, call, kBackwardShapes[index]).start(queue, workspace, complete_row_terms);
  with_config<BackwardConfig, kBackwardShapeCount>(
      call.a, index, [&](auto config) { launch_backward<decltype(config)>(queue, work); });
}

}  // namespace flashattn::gpu::nvidia::sm80
