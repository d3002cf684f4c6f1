#include <climits>
#include <initializer_list>

#include "gpu/decode/limits.h"
#include "gpu/launch.cuh"
#include "rocm/mfma/forward.cuh"
#include "rocm/mfma/forward.h"

namespace flashattn::rocm {
namespace {

struct ForwardShape {
  int head_size;
  int value_size;
  int resident_blocks;
  int shared_bytes;
  void (*launch)(const Queue&, int blocks, const ForwardParams&);
};

template <int kHeadSize, int kValueSize>
void launch_forward(const Queue& queue, int blocks, const ForwardParams& params) {
  if (params.a.q.type == Type::kBf16) {
    launch<forward_kernel<Type::kBf16, kHeadSize, kValueSize>>(queue, {blocks, kThreads}, params);
  } else {
    launch<forward_kernel<Type::kFp16, kHeadSize, kValueSize>>(queue, {blocks, kThreads}, params);
  }
}

template <int kHeadSize, int kValueSize>
ForwardShape shape_of() {
  return {kHeadSize, kValueSize, kForwardBlocks<kHeadSize, kValueSize>,
          sizeof(ForwardShared<kHeadSize, kValueSize>), launch_forward<kHeadSize, kValueSize>};
}

ForwardShape choose_shape(const Attention& a) {
  for (const ForwardShape& shape :
       {shape_of<64, 64>(), shape_of<128, 128>(), shape_of<192, 128>()}) {
    if (a.head_size <= shape.head_size && a.value_size <= shape.value_size) return shape;
  }
  return shape_of<256, 256>();
}

// Every tile gets a block, and the chip hands them out in order.
SchedulePlan plan_schedule(const Attention& a) { return {a, kForwardRows, INT_MAX, kForwardKeys}; }

}  // namespace

Obstacle forward_obstacle(const Attention& a) {
  if (const Obstacle obstacle = cache_obstacle(a)) return obstacle;
  return {"the cache", is_quantised(a.k.type) ? "is quantised" : nullptr};
}

uint64_t forward_workspace(const Queue& /*queue*/, const Attention& a) {
  return plan_schedule(a).workspace_bytes();
}

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const ForwardShape shape = choose_shape(a);
  add_kernel(plan, forward_workspace(queue, a), "mfma forward, %s, heads %d/%d, tile %dx%d, %d KiB",
             name_of(a.q.type), shape.head_size, shape.value_size, kForwardRows, kForwardKeys,
             ceil_div(shape.shared_bytes, 1024));
}

void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace) {
  const ForwardShape shape = choose_shape(a);
  ForwardParams params{a, plan_schedule(a).start(queue, a, workspace, least_queries), 0};
  // A section is measured by the blocks that run at once, not by those that are launched.
  params.schedule.tiling.section_tiles =
      a.is_banded() ? queue.multiprocessors * shape.resident_blocks : 1;
  for (; params.first_position < params.schedule.blocks; params.first_position += kMostGridBlocks) {
    shape.launch(queue, lesser(params.schedule.blocks - params.first_position, kMostGridBlocks),
                 params);
  }
}

}  // namespace flashattn::rocm
