#include <numeric>

#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

// What needs no code in the loop over keys; what quick steps apply too; and what the kLight variant
// has code for. Any other feature but a bias gets kAll, in which every step is careful.
constexpr Features kPlain =
    kBasicFeatures - Feature::kStatistics + Feature::kPages + Feature::kProbs;
constexpr Features kQuick = kPlain + Features{Feature::kSoftcap, Feature::kBlocks, Feature::kMask,
                                              Feature::kRanges, Feature::kDropout};
constexpr Features kLight = kQuick + Feature::kAlibi;

OptionSet option_set_of(const Attention& a, Features features) {
  const ForwardShape& shape = kForwardShapes[choose_forward_shape(a)];
  if (a.kept && splits_tiles(a.kept, shape.tile_rows(), shape.block_keys)) return OptionSet::kAll;
  if (!(features - kQuick - Feature::kBias) && shape.staged_output && can_map_bias(a))
    return OptionSet::kStagedBias;
  if (features - kLight) return OptionSet::kAll;
  return features - kPlain ? OptionSet::kLight : OptionSet::kNone;
}

int shape_of(const Attention& a, OptionSet options) {
  return options == OptionSet::kNone ? choose_plain_shape(a) : choose_forward_shape(a);
}

// They hide a key before they scale its product.
bool has_quick_steps(const Attention& a, OptionSet options) {
  return options != OptionSet::kAll && !a.alibi && (a.softcap > 0 || a.scale > 0);
}

using Launcher = void (*)(const Queue&, const ForwardParams&);

template <Type kType, int kShape>
Launcher launcher_with(OptionSet options) {
  if constexpr (kShape < kFirstNarrowedShape) {
    if (options == OptionSet::kLight)
      return launch_forward<ForwardConfig<kType, kShape, OptionSet::kLight>>;
    if (options == OptionSet::kAll)
      return launch_forward<ForwardConfig<kType, kShape, OptionSet::kAll>>;
    if constexpr (kForwardShapes[kShape].staged_output) {
      if (options == OptionSet::kStagedBias)
        return launch_forward<ForwardConfig<kType, kShape, OptionSet::kStagedBias>>;
    }
  }
  return launch_forward<ForwardConfig<kType, kShape, OptionSet::kNone>>;
}

template <int kShape = 0>
Launcher launcher(Type type, int shape, OptionSet options) {
  if constexpr (kShape + 1 < kForwardShapeCount) {
    if (shape != kShape) return launcher<kShape + 1>(type, shape, options);
  }
  return type == Type::kFp16 ? launcher_with<Type::kFp16, kShape>(options)
                             : launcher_with<Type::kBf16, kShape>(options);
}

SchedulePlan plan_schedule(const Queue& queue, const Attention& a, const ForwardShape& shape) {
  return {a, shape.tile_rows(), queue.multiprocessors, shape.block_keys};
}

Extents cache_extents(const Attention& a, int channels) {
  return a.pages ? Extents{a.pages.count, a.pages.size, a.k_heads, channels}
                 : Extents{a.batch, a.k_tokens, a.k_heads, channels};
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  if (const Obstacle obstacle = cache_map_obstacle(a)) return obstacle;
  return {"out", a.out.data != nullptr ? tma_obstacle(a.out, a.q_tokens) : nullptr};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  const auto& [queue, a, features, queries] = task;
  return plan_schedule(queue, a, kForwardShapes[choose_forward_shape(a)]).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  const OptionSet options = option_set_of(a, task.features);
  const ForwardShape& shape = kForwardShapes[shape_of(a, options)];
  describe(plan, ", %s, heads %d/%d, tile %dx%d%s", name_of(a.q.type), shape.head_size,
           shape.value_size, shape.tile_rows(), shape.block_keys,
           options != OptionSet::kNone ? ", featured" : "");
}

void run(const AttentionTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Attention& a = task.call;
  const OptionSet options = option_set_of(a, task.features);
  const int index = shape_of(a, options);
  const ForwardShape& shape = kForwardShapes[index];
  const int box_rows = box_rows_of(a, shape.block_keys);
  const ForwardParams params{
      make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, 64),
      make_cache_map(a, a.k, a.head_size, box_rows),
      make_cache_map(a, a.v, a.value_size, box_rows),
      make_tensor_map(a.out, {a.batch, a.q_tokens, a.q_heads, a.value_size}, 16),
      options == OptionSet::kStagedBias ? make_bias_map(a, 16) : CUtensorMap{},
      a,
      plan_schedule(queue, a, shape).start(queue, a, workspace, task.queries.begin),
      a.scale * kLog2E,
      box_rows,
      !has_quick_steps(a, options)};
  launcher(a.q.type, index, options)(queue, params);
}

}  // namespace

bool stages_bias(const Attention& a) {
  return !why_not(a) && option_set_of(a, features_of(a)) == OptionSet::kStagedBias;
}

Obstacle cache_map_obstacle(const Attention& a) {
  const int tokens = cache_extents(a, 0).tokens;
  if (const char* why = tma_obstacle(a.k, tokens)) return {"k", why};
  return {"v", tma_obstacle(a.v, tokens)};
}

int box_rows_of(const Attention& a, int block_keys) {
  return a.pages ? std::gcd<int>(a.pages.size, block_keys) : block_keys;
}

CUtensorMap make_cache_map(const Attention& a, const Rows& rows, int channels, int box_rows) {
  return make_tensor_map(rows, cache_extents(a, channels), box_rows);
}

AttentionKernel forward() {
  return {
      .name = "sm90 wgmma forward",
      .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_WGMMA},
      .accepts = kBasicFeatures + kScoreFeatures +
                 Features{Feature::kPages, Feature::kDropout, Feature::kProbs, Feature::kRanges},
      .why_not = why_not,
      .skips_short_sequences = true,
      .workspace_bytes = workspace_bytes,
      .describe = describe_variant,
      .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
