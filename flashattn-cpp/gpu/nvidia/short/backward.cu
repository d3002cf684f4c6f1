#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/fragment.cuh"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/short/backward.h"
#include "gpu/nvidia/short/short.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kMostKeys = kMostShortWarps * kWarpRows;

bool wants(const Backward& call) {
  const Attention& a = call.a;
  if (call.d_sinks) return false;
  return a.cu_q ? a.cu_k && !a.k_len : !a.cu_k && a.k_tokens <= kMostKeys;
}

ShortBackwardCut choose_cut(const BackwardTask& task) {
  const Attention& a = task.call.a;
  return a.cu_q ? ShortBackwardCut{kMostShortWarps, 1} : fastest_backward_cut(task.queue, a).cut;
}

Obstacle why_not(const Backward& call) {
  if (const Obstacle obstacle = backward_obstacle(call)) return obstacle;
  if (const Obstacle obstacle = short_obstacle(call.a)) return obstacle;
  return {"d_out", alignment_obstacle(call.d_out)};
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  const Attention& a = task.call.a;
  const ShortBackwardCut cut = choose_cut(task);
  describe(plan, ", %s, heads %d, %d warps", name_of(a.q.type), short_head_size(a), cut.warps);
  if (cut.parts > 1) describe(plan, ", split %d", int{cut.parts});
}

template <Type kType>
auto launcher(int size) {
  return size == 32    ? launch_shortbackward<ShortBackwardConfig<kType, 32>>
         : size == 64  ? launch_shortbackward<ShortBackwardConfig<kType, 64>>
         : size == 128 ? launch_shortbackward<ShortBackwardConfig<kType, 128>>
                       : launch_shortbackward<ShortBackwardConfig<kType, 256>>;
}

void run(const BackwardTask& task, void* /*workspace*/) {
  const Attention& a = task.call.a;
  const int size = short_head_size(a);
  const auto launch =
      a.q.type == Type::kFp16 ? launcher<Type::kFp16>(size) : launcher<Type::kBf16>(size);
  launch(task.queue, {a.k_heads, a.group(), choose_cut(task), task.queries.end - 1, task.call});
}

}  // namespace

BackwardKernel short_backward(bool (*pays)(const Queue& queue, const Backward& call)) {
  return {.name = "mma.sync short backward",
          .id = {FLASHATTN_KERNEL_BACKWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts =
              kBasicFeatures - Feature::kBatchInvariant +
              Features{Feature::kBias, Feature::kMask, Feature::kDropout, Feature::kDeterministic},
          .wants = wants,
          .pays = pays,
          .why_not = why_not,
          .most_queries = [](const Backward& call) { return call.a.cu_q ? kMostKeys : kMaxTokens; },
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia
