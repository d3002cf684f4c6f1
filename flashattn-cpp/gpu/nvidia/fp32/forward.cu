// fp32 forward. A block takes a tile of one head's queries.
#include <climits>

#include "gpu/device/launch.cuh"
#include "gpu/kernels/schedule.h"
#include "gpu/nvidia/fp32/attend.cuh"
#include "gpu/nvidia/fp32/calls.h"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/teams.cuh"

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

// Whether the blocks of a cluster may divide a tile's keys.
constexpr bool splits_keys(Shape shape) { return kHasClusters && shape.slabs == 1; }

template <bool kSmall, int kIndex>
struct ForwardConfig {
  using QueryRows = HeadRows;
  static constexpr Shape kShape = (kSmall ? kSmallForwardShapes : kForwardShapes)[kIndex];
  static constexpr bool kEager = false;
  static constexpr bool kMayDrop = true;
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.blocks)
    fp32_forward_kernel(const __grid_constant__ Attention a, const Tiling tiling, Divisor parts) {
  constexpr Shape kShape = Config::kShape;
  constexpr int kRows = kShape.rows;
  auto& shared = *dynamic_shared<AttendShared<Config>>();
  const int position = static_cast<int>(blockIdx.x) / parts;
  // Without lengths, the job depends on nothing in memory.
  if (tiling.sequences != nullptr) await_predecessor();
  const bool has_job = position < tiling.count(a);
  if (has_job && threadIdx.x == 0) {
    const TileId id = tiling.locate(a, position);
    const Sequence sequence = tiling.sequence(a, id.batch);
    const Range queries{id.index * kRows, lesser((id.index + 1) * kRows, sequence.q_len)};
    shared.job = {sequence,
                  {id.batch, sequence.q_start + queries.begin, id.head, queries.size()},
                  id.head / a.group(),
                  part_of(sequence.keys_of_any(queries), kShape.columns, own_part(parts), parts)};
  }
  if (threadIdx.x / kLanes == 1) prefetch_parameters(a);
  await_predecessor();
  __syncthreads();
  // Only offsets that have raised a fault leave a tile without queries.
  if (!has_job || shared.job.rows.count == 0) return;
  Attender<Config> attender(a, shared);
  attender.attend();
  if constexpr (splits_keys(kShape)) {
    if (parts > 1)
      return attender.template merge_results<TeamResults<kShape.head_size, kShape.warps>>(parts);
  }
  attender.store_results();
}

int64_t tiles_of(const Attention& a, Shape shape) {
  Tiling tiling{};
  tiling.rows = shape.rows;
  return tiling.most_per_head(a) * a.q_heads;
}

// The blocks of a cluster: as many as give each multiprocessor two, but each over a step of keys.
int choose_parts(const Queue& queue, const Attention& a, Shape shape) {
  constexpr int kMostParts = 8;
  if (!splits_keys(shape) || a.batch_invariant) return 1;
  int parts = 1;
  while (parts < kMostParts && a.mean_keys() > 64 * parts &&
         tiles_of(a, shape) * parts <= queue.multiprocessors) {
    parts *= 2;
  }
  return parts;
}

template <class Config>
void launch_forward(const Queue& queue, const Attention& a, Schedule schedule) {
  constexpr Shape kShape = Config::kShape;
  constexpr int kBytes = sizeof(AttendShared<Config>);
  static_assert(kBytes <= kLeastSharedKib * 1024);
  // Sections (see order_tiles) are sized by resident thread blocks, not launched ones.
  schedule.tiling.section_tiles =
      a.is_banded() ? queue.multiprocessors * blocks_that_fit(queue, kBytes, kShape.blocks) : 1;
  const int parts = choose_parts(queue, a, kShape);
  launch<fp32_forward_kernel<Config>>(queue,
                                      {schedule.blocks * parts, kShape.threads(), kBytes, 0, parts},
                                      a, schedule.tiling, Divisor(parts));
}

// Whether tiles of half the height waste so much less that they are faster.
bool suits_small_tiles(const Queue& queue, const Attention& a) {
  const Shape small = shape_of<kSmallForwardShapes>(a);
  if (a.batch_invariant || greater(a.head_size, a.value_size) > kLargestSmallHead) return false;
  const int64_t tokens = int64_t{a.q_tokens} * (a.cu_q ? 1 : a.batch);
  // One tall tile of wide heads keeps a multiprocessor busy, unless it waits for tables or idles.
  const bool is_even = small.head_size > 64 && !a.is_featured() && !a.is_banded();
  return tokens / a.batch <= (a.has_query_lengths() ? 2 : 1) * small.rows ||
         tokens <= (is_even ? 3 : 4) * small.rows * queue.multiprocessors / 2 / a.q_heads;
}

// Returns use(the Config that takes a call).
template <class Use>
auto with_config(const Queue& queue, const Attention& a, const Use& use) {
  if (suits_small_tiles(queue, a)) {
    return with_shape<kSmallForwardShapes>(a, [&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      return use(
          ForwardConfig<kSmallForwardShapes[kIndex].head_size <= kLargestSmallHead, kIndex>{});
    });
  }
  return with_shape<kForwardShapes>(
      a, [&](auto index) { return use(ForwardConfig<false, decltype(index)::value>{}); });
}

Shape choose_shape(const Queue& queue, const Attention& a) {
  return with_config(queue, a, [](auto config) { return decltype(config)::kShape; });
}

// Not persistent: each tile gets a thread block, and the GPU starts them in order.
SchedulePlan plan_schedule(const AttentionTask& task) {
  return {task.call, choose_shape(task.queue, task.call).rows, INT_MAX};
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = layout_obstacle(a)) return obstacle;
  return {"out", a.out.data != nullptr ? alignment_obstacle(a.out) : nullptr};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  return plan_schedule(task).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Shape shape = choose_shape(task.queue, task.call);
  describe(plan, ", heads %d, tile %dx%d", shape.head_size, shape.rows, shape.columns);
  const int parts = choose_parts(task.queue, task.call, shape);
  if (parts > 1) describe(plan, ", split %d", parts);
}

void run(const AttentionTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Attention& a = task.call;
  const Schedule schedule = plan_schedule(task).start(queue, a, workspace, task.queries.begin);
  with_config(queue, a, [&](auto config) { launch_forward<decltype(config)>(queue, a, schedule); });
}

}  // namespace

// It is if a block has few keys, or else if full tiles occupy the GPU.
bool beats_decoding(const Queue& queue, const Attention& a) {
  if (a.batch_invariant || a.pages || a.has_query_lengths()) return false;
  const Shape shape = choose_shape(queue, a);
  const int parts = choose_parts(queue, a, shape);
  const int64_t blocks = tiles_of(a, shape) * parts;
  if (a.k_tokens <= 4 * shape.columns * parts) return blocks <= 3 * queue.multiprocessors;
  return parts > 1 && a.q_tokens >= shape.rows && blocks >= queue.multiprocessors * 0.9;
}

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
