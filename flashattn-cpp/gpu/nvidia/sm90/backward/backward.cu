#include <iterator>

#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/sm90/backward/backward.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

int choose_shape(const Attention& a) {
  const auto suits = [&](const BackwardShape& shape) {
    return a.head_size <= shape.head_size && a.value_size <= shape.value_size &&
           (shape.has_options || !a.is_featured());
  };
  int index = 0;
  while (!suits(kBackwardShapes[index])) ++index;
  return index;
}

BackwardOptions options_of(const Attention& a) {
  if (!a.is_featured()) return BackwardOptions::kNone;
  const BackwardShape& shape = kBackwardShapes[choose_shape(a)];
  if (a.softcap > 0 || a.alibi ||
      (a.kept && splits_tiles(a.kept, shape.block_queries(), kBackwardTileKeys))) {
    return BackwardOptions::kAll;
  }
  const bool is_whole = !shape.has_two_passes();
  if (a.dropout) return is_whole ? BackwardOptions::kDropout : BackwardOptions::kAll;
  const bool is_staged =
      is_whole && a.bias.type == a.q.type && a.bias.token_stride != 0 && can_map_bias(a);
  return is_staged ? BackwardOptions::kStagedBias : BackwardOptions::kLight;
}

// Launches the shape at `index`, which is kIndex or a later one.
template <Type kType, BackwardOptions kOptions, int kIndex = 0>
void launch_passes(const Queue& queue, const BackwardParams& params, int index) {
  if constexpr (kIndex + 1 < std::size(kBackwardShapes)) {
    if (index != kIndex) return launch_passes<kType, kOptions, kIndex + 1>(queue, params, index);
  }
  constexpr BackwardShape kShape = kBackwardShapes[kIndex];
  if constexpr (kShape.has_options || kOptions == BackwardOptions::kNone) {
    if constexpr (!kShape.has_two_passes()) {
      launch_backward<BackwardConfig<kType, kIndex, Pass::kWhole, kOptions>>(queue, params);
    } else if constexpr (kOptions != BackwardOptions::kStagedBias &&
                         kOptions != BackwardOptions::kDropout) {
      launch_backward<BackwardConfig<kType, kIndex, Pass::kValues, kOptions>>(queue, params);
      launch_backward<BackwardConfig<kType, kIndex, Pass::kKeysAndQueries, kOptions>>(queue,
                                                                                      params);
    }
  }
}

template <Type kType>
auto launcher(BackwardOptions options) {
  switch (options) {
    case BackwardOptions::kNone:
      return launch_passes<kType, BackwardOptions::kNone>;
    case BackwardOptions::kLight:
      return launch_passes<kType, BackwardOptions::kLight>;
    case BackwardOptions::kStagedBias:
      return launch_passes<kType, BackwardOptions::kStagedBias>;
    case BackwardOptions::kDropout:
      return launch_passes<kType, BackwardOptions::kDropout>;
    default:
      return launch_passes<kType, BackwardOptions::kAll>;
  }
}

Obstacle why_not(const Backward& call) {
  const Attention& a = call.a;
  if (const Obstacle obstacle = backward_obstacle(call)) return obstacle;
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  if (const char* why = tma_obstacle(a.k, a.k_tokens)) return {"k", why};
  return {"v", tma_obstacle(a.v, a.k_tokens)};
}

uint64_t workspace_bytes(const BackwardTask& task) {
  return BackwardPlan(task.call, choose_cut(task.queue, task.call.a)).workspace_bytes();
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  const auto& [queue, call, features, queries] = task;
  const BackwardCut cut = choose_cut(queue, call.a);
  describe(plan, ", %s, heads %d, tile %dx%d%s", name_of(call.a.q.type),
           kBackwardShapes[choose_shape(call.a)].head_size, cut.block_queries, cut.tile_keys,
           call.a.is_featured() ? ", featured" : "");
}

void run(const BackwardTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Backward& call = task.call;
  const Attention& a = call.a;
  const BackwardCut cut = choose_cut(queue, a);
  const BackwardWork work =
      BackwardPlan(call, cut).start(queue, workspace, complete_row_terms, task.queries.begin);
  const auto query_map = [&](const Rows& rows, int channels) {
    return make_tensor_map(rows, {a.batch, a.q_tokens, a.q_heads, channels}, cut.block_queries);
  };
  const auto key_map = [&](const Rows& rows, int channels) {
    return make_tensor_map(rows, {a.batch, a.k_tokens, a.k_heads, channels}, cut.tile_keys);
  };
  const BackwardOptions options = options_of(a);
  const BackwardParams params{
      query_map(a.q, a.head_size),
      key_map(a.k, a.head_size),
      key_map(a.v, a.value_size),
      query_map(work.call.d_out, a.value_size),
      options == BackwardOptions::kStagedBias ? make_bias_map(a, cut.block_queries) : CUtensorMap{},
      work};
  const auto launch =
      a.q.type == Type::kBf16 ? launcher<Type::kBf16>(options) : launcher<Type::kFp16>(options);
  launch(queue, params, choose_shape(a));
}

}  // namespace

BackwardCut choose_cut(const Queue& queue, const Attention& a) {
  const BackwardShape& shape = kBackwardShapes[choose_shape(a)];
  return {kBackwardTileKeys, shape.block_queries(), shape.key_columns(), shape.value_size,
          queue.multiprocessors};
}

bool stages_bias(const Backward& call) {
  return !why_not(call) && options_of(call.a) == BackwardOptions::kStagedBias;
}

BackwardKernel backward() {
  return {.name = "sm90 wgmma backward",
          .id = {FLASHATTN_KERNEL_BACKWARD, FLASHATTN_INSTRUCTIONS_WGMMA},
          .accepts = kBasicFeatures + kScoreFeatures +
                     Features{Feature::kDropout, Feature::kDeterministic, Feature::kRanges,
                              Feature::kBiasGradient},
          .why_not = why_not,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
