// fp32 forward. A block takes a tile of one head's queries.
#include <climits>

#include "gpu/device/launch.cuh"
#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/fp32/attend.cuh"
#include "gpu/nvidia/fp32/calls.h"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia::fp32 {
namespace {

struct HeadRows {
  int batch;
  int first_token;
  int only_head;
  int count;

  FA_DEVICE int token(int row) const { return first_token + row; }
  FA_DEVICE int head(int /*row*/) const { return only_head; }
};

template <bool kSmall, int kIndex>
struct ForwardConfig {
  using QueryRows = HeadRows;
  static constexpr Shape kShape = (kSmall ? kSmallForwardShapes : kForwardShapes)[kIndex];
  static constexpr bool kEager = false;
  static constexpr bool kMayDrop = true;
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.blocks)
    fp32_forward_kernel(const __grid_constant__ Attention a, const Tiling tiling) {
  constexpr int kRows = Config::kShape.rows;
  auto& shared = *dynamic_shared<AttendShared<Config>>();
  const auto position = static_cast<int>(blockIdx.x);
  await_predecessor();
  if (position >= tiling.count(a)) return;
  if (threadIdx.x == 0) {
    const TileId id = tiling.locate(a, position);
    const Sequence sequence = tiling.sequence(a, id.batch);
    const Range queries{id.index * kRows, lesser((id.index + 1) * kRows, sequence.q_len)};
    shared.job = {sequence,
                  {id.batch, sequence.q_start + queries.begin, id.head, queries.size()},
                  id.head / a.group(),
                  sequence.keys_of_any(queries)};
  }
  __syncthreads();
  // Only offsets that have raised a fault leave a tile without queries.
  if (shared.job.rows.count == 0) return;
  Attender<Config> attender(a, shared);
  attender.attend();
  attender.store_results();
}

template <class Config>
void launch_forward(const Queue& queue, const Attention& a, Schedule schedule) {
  constexpr Shape kShape = Config::kShape;
  constexpr int kBytes = sizeof(AttendShared<Config>);
  static_assert(kBytes <= kLeastSharedKib * 1024);
  // Sections (see order_tiles) are sized by resident thread blocks, not launched ones.
  schedule.tiling.section_tiles =
      a.is_banded() ? queue.multiprocessors * blocks_that_fit(queue, kBytes, kShape.blocks) : 1;
  launch<fp32_forward_kernel<Config>>(queue, {schedule.blocks, kShape.threads(), kBytes}, a,
                                      schedule.tiling);
}

// Whether tiles of half the height waste so much less that they are faster.
bool suits_small_tiles(const Queue& queue, const Attention& a) {
  const Shape small = shape_of<kSmallForwardShapes>(a);
  if (a.batch_invariant || greater(a.head_size, a.value_size) > small.head_size) return false;
  const int64_t tokens = int64_t{a.q_tokens} * (a.cu_q ? 1 : a.batch);
  return tokens / a.batch <= (a.has_query_lengths() ? 2 : 1) * small.rows ||
         tokens <= 2 * small.rows * queue.multiprocessors / a.q_heads;
}

// Returns use(the Config that takes a call).
template <class Use>
auto with_config(const AttentionTask& task, const Use& use) {
  if (suits_small_tiles(task.queue, task.call)) {
    return with_shape<kSmallForwardShapes>(
        task.call, [&](auto index) { return use(ForwardConfig<true, decltype(index)::value>{}); });
  }
  return with_shape<kForwardShapes>(
      task.call, [&](auto index) { return use(ForwardConfig<false, decltype(index)::value>{}); });
}

Shape choose_shape(const AttentionTask& task) {
  return with_config(task, [](auto config) { return decltype(config)::kShape; });
}

// Not persistent: each tile gets a thread block, and the GPU starts them in order.
SchedulePlan plan_schedule(const AttentionTask& task) {
  return {task.call, choose_shape(task).rows, INT_MAX};
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = layout_obstacle(a)) return obstacle;
  return {"out", a.out.data != nullptr ? alignment_obstacle(a.out) : nullptr};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  return plan_schedule(task).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Shape shape = choose_shape(task);
  describe(plan, ", heads %d, tile %dx%d", shape.head_size, shape.rows, shape.columns);
}

void run(const AttentionTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Attention& a = task.call;
  const Schedule schedule = plan_schedule(task).start(queue, a, workspace, task.queries.begin);
  with_config(task, [&](auto config) { launch_forward<decltype(config)>(queue, a, schedule); });
}

}  // namespace

AttentionKernel forward() {
  return {.name = "fp32 mma.sync forward",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kFeatures + Features{Feature::kPages, Feature::kDropout, Feature::kProbs},
          .wants = is_fp32,
          .why_not = why_not,
          .skips_short_sequences = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::fp32
