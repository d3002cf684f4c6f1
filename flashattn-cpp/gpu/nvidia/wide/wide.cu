#include <climits>

#include "gpu/kernels/decode/decode.h"
#include "gpu/kernels/row_offsets.h"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/wide/wide.h"

namespace flashattn::gpu::nvidia {
namespace {

// The rows, in all heads, up to which a sequence alone leaves much of a card idle without split-KV.
constexpr int kMostChunkRows = 4096;
constexpr int kLeastChunkQueries = 64;
constexpr int kSlackSteps = 8;  // they cost about as much as merging a split tile

enum Height { kDecoding, kTall };

int choose_shape(const Attention& a, Height height) {
  if (has_quantised_cache(a)) return kQuantisedWideShape;
  if (greater(a.head_size, a.value_size) > kWideShapes[kTallWideShape].head_size)
    return kWidestShape;
  return height == kTall ? kTallWideShape : kShortWideShape;
}

using Launcher = void (*)(const Queue&, const WideParams&);

template <Type kType>
Launcher launcher_of_shape(int shape) {
  if (shape == kShortWideShape) return launch_wide<WideConfig<kType, kShortWideShape>>;
  if (shape == kTallWideShape) return launch_wide<WideConfig<kType, kTallWideShape>>;
  return launch_wide<WideConfig<kType, kWidestShape>>;
}

Launcher launcher(const Attention& a, Height height) {
  if (a.k.type == Type::kE4m3) return launch_wide<WideConfig<Type::kE4m3, kQuantisedWideShape>>;
  if (a.k.type == Type::kInt8) return launch_wide<WideConfig<Type::kInt8, kQuantisedWideShape>>;
  const int shape = choose_shape(a, height);
  return a.k.type == Type::kFp16 ? launcher_of_shape<Type::kFp16>(shape)
                                 : launcher_of_shape<Type::kBf16>(shape);
}

template <Height kHeight>
void describe_shape(const AttentionTask& task, flashattn_plan& plan) {
  const WideShape& shape = kWideShapes[choose_shape(task.call, kHeight)];
  describe(plan, ", %s, heads %d, tile %dx%d, %d KiB", name_of(task.call.k.type), shape.head_size,
           shape.rows(), kWideStepKeys,
           ceil_div(shape.shared_bytes(loads_early(task.queue, shape)), 1024));
}

Workers choose_workers(const AttentionTask& task, Height height) {
  const Attention& a = task.call;
  const WideShape& shape = kWideShapes[choose_shape(a, height)];
  const int blocks = blocks_that_fit(task.queue, shape.shared_bytes(), shape.blocks());
  return {a.group(),     shape.rows(), greater(shape.rows() / a.group(), 1), 1,
          kWideStepKeys, kSlackSteps,  task.queue.multiprocessors * blocks,  1};
}

// A kernel under split-KV, for the sequences of up to kMostQueries queries.
template <Height kHeight, int (*kMostQueries)(const Attention&)>
AttentionKernel splitting(const char* name, int32_t kind) {
  const auto wants = [](const Attention& a) {
    const int most = kMostQueries(a);
    return is_wide(a) && most > 0 && (most == kMaxTokens || a.may_have_few_queries(most));
  };
  const auto most_queries = [](const Attention& a) {
    return a.q_tokens <= kMostQueries(a) ? kMaxTokens : kMostQueries(a);
  };
  const auto workspace_bytes = [](const AttentionTask& task) {
    return split_workspace(task.call, choose_workers(task, kHeight), task.queries.end - 1,
                           task.queries.begin);
  };
  const auto run = [](const AttentionTask& task, void* workspace) {
    const auto launch = [](const Queue& queue, const DecodeParams& params) {
      launcher(params.a, kHeight)(queue, {params, {}});
    };
    run_split(task.queue, task.call, choose_workers(task, kHeight), task.queries.end - 1, launch,
              workspace, task.queries.begin);
  };
  return {.name = name,
          .id = {kind, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kWideFeatures,
          .wants = wants,
          .why_not = wide_obstacle,
          .most_queries = most_queries,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_shape<kHeight>,
          .run = run};
}

// Those whose rows fit one tile, and so read each key once. No other kernel reads a quantised cache
// that is not gathered.
int decoded_queries(const Attention& a) {
  return has_quantised_cache(a) ? kMaxTokens : kDecodeRows / a.group();
}

const char* format_obstacle(const Attention& a, const Quantisation& quantisation, int channels) {
  if (channels % 16 != 0 || channels > kWideShapes[kQuantisedWideShape].head_size)
    return "is quantised, and its size is over 512 or not a multiple of 16";
  if (quantisation.zeros.data != nullptr) return "has zero points";
  const bool by_both =
      scaled_by_token(a, quantisation.scales) && quantisation.scales.channel_stride != 0;
  return by_both ? "has scales that vary by both token and channel" : nullptr;
}

Obstacle decoding_obstacle(const Attention& a) {
  if (has_quantised_cache(a)) {
    if (a.k.type != a.v.type || (a.k.type != Type::kE4m3 && a.k.type != Type::kInt8))
      return {"k and v", "are quantised, but not both to e4m3 or int8"};
    if (const char* why = format_obstacle(a, a.k_quantisation, a.head_size)) return {"k", why};
    if (const char* why = format_obstacle(a, a.v_quantisation, a.value_size)) return {"v", why};
  }
  return wide_obstacle(a);
}

int chunk_queries(const Attention& a) {
  return greater(kMostChunkRows / a.q_heads, kLeastChunkQueries);
}

// Not if a dense batch has full tiles for the whole card.
bool chunks_pay(const Queue& queue, const Attention& a) {
  if (a.batch_invariant || a.has_query_lengths() || a.q_tokens < kLeastChunkQueries) return true;
  return int64_t{a.batch} * a.q_heads * (a.q_tokens / kLeastChunkQueries) < queue.multiprocessors;
}

int tall_rows(const Attention& a) { return kWideShapes[choose_shape(a, kTall)].rows(); }

}  // namespace

Obstacle wide_obstacle(const Attention& a) {
  if (const Obstacle obstacle = row_size_obstacle(a)) return obstacle;
  if (!row_offsets_fit(a, a.k, a.k_heads - 1) || !row_offsets_fit(a, a.v, a.k_heads - 1))
    return {"k or v", "spans 64 GiB or more"};
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  if (const char* why = alignment_obstacle(a.k)) return {"k", why};
  if (const char* why = alignment_obstacle(a.v)) return {"v", why};
  return {"out", alignment_obstacle(a.out)};
}

uint64_t scheduled_workspace(const Attention& a, int tile_rows) {
  return SchedulePlan(a, tile_rows, INT_MAX).workspace_bytes();
}

WideParams start_schedule(const AttentionTask& task, int tile_rows, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  WideParams params{};
  params.a = a;
  params.schedule = SchedulePlan(a, tile_rows, INT_MAX).start(queue, a, workspace, queries.begin);
  // Sections (see order_tiles) are sized by resident thread blocks, not launched ones.
  params.schedule.tiling.section_tiles = a.is_banded() ? queue.multiprocessors : 1;
  return params;
}

AttentionKernel wide_decode() {
  AttentionKernel kernel =
      splitting<kDecoding, decoded_queries>("mma.sync wide decode", FLASHATTN_KERNEL_DECODE);
  kernel.accepts = kWideFeatures + Feature::kQuantisedCache;
  kernel.why_not = decoding_obstacle;
  return kernel;
}

AttentionKernel wide_chunk() {
  AttentionKernel kernel =
      splitting<kTall, chunk_queries>("mma.sync wide chunks", FLASHATTN_KERNEL_CHUNK);
  kernel.pays = chunks_pay;
  return kernel;
}

AttentionKernel wide_forward() {
  const auto workspace_bytes = [](const AttentionTask& task) {
    return scheduled_workspace(task.call, tall_rows(task.call));
  };
  const auto run = [](const AttentionTask& task, void* workspace) {
    launcher(task.call, kTall)(task.queue, start_schedule(task, tall_rows(task.call), workspace));
  };
  return {.name = "mma.sync wide forward",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kWideFeatures,
          .wants = is_wide,
          .why_not = wide_obstacle,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_shape<kTall>,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia
