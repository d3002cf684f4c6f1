// fp32 backward: a kernel for dq, one for dk and dv, and one that refines coarse lses.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/backward/coarse.cuh"
#include "gpu/nvidia/fp32/calls.h"
#include "gpu/nvidia/fp32/differentiate.cuh"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia::fp32 {
namespace {

template <int kIndex, Across kColumnsAre>
struct BackwardConfig {
  static constexpr Across kAcross = kColumnsAre;
  static constexpr Shape kShape = (kAcross == Across::kKeys ? kQueryShapes : kKeyShapes)[kIndex];
  static_assert(kQueryShapes[kIndex].head_size == kKeyShapes[kIndex].head_size &&
                kQueryShapes[kIndex].rows % kKeyShapes[kIndex].columns == 0);
};

// Makes some of a unit's queries the job. The whole block calls.
FA_DEVICE void hold_queries(const Attention& a, const Unit& unit, Range queries, BackwardJob& job) {
  if (threadIdx.x == 0) {
    job = {unit.sequence,
           unit.batch,
           unit.head / a.group(),
           {unit.head, unit.head + 1},
           queries,
           unit.sequence.keys_of_any(queries)};
  }
  __syncthreads();
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), 1)
    fp32_refine_kernel(const __grid_constant__ BackwardWork work) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *dynamic_shared<BackwardShared<Config>>();
  // Measuring needs no d_out, and a unit has a thread for each query.
  auto* const states = reinterpret_cast<SoftmaxState*>(&shared.held.mixing);
  await_predecessor();
  for_each_coarse_unit(work, [&](int index) {
    const Unit unit = work.unit_at(index);
    for (int first = unit.queries.begin; first < unit.queries.end; first += kShape.rows) {
      __syncthreads();
      hold_queries(work.call.a, unit, overlap(unit.queries, {first, first + kShape.rows}),
                   shared.job);
      Differentiator<Config>(work, shared).measure(states + (first - unit.queries.begin));
    }
    split_coarse_lse<kShape.threads()>(work, index, unit, states);
  });
}

// One block per unit, last first: under a causal mask those take longest.
template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.blocks)
    fp32_dq_kernel(const __grid_constant__ BackwardWork work) {
  auto& shared = *dynamic_shared<BackwardShared<Config>>();
  await_predecessor();
  const auto index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  if (index >= work.units()) return;
  const Unit unit = work.unit_at(index);
  if (unit.queries.size() == 0) return;
  hold_queries(work.call.a, unit, unit.queries, shared.job);
  Differentiator<Config> differentiator(work, shared);
  differentiator.differentiate();
  differentiator.store(shared.job.rows.size());
}

// Narrows a job to the block's part of its heads, or if they are too few, of its queries.
FA_DEVICE void take_part(BackwardJob& job, int step, const Divisor& parts) {
  if (parts < 2 * job.heads.size()) {
    job.heads = part_of(job.heads, 1, own_part(parts), parts);
    if (job.heads.size() == 0) job.columns = {0, 0};
  } else {
    const Range steps{job.columns.begin / step * step, job.columns.end};
    job.columns = overlap(job.columns, part_of(steps, step, own_part(parts), parts));
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.blocks)
    fp32_dk_dv_kernel(const __grid_constant__ BackwardWork work, Divisor parts) {
  auto& shared = *dynamic_shared<BackwardShared<Config>>();
  const Attention& a = work.call.a;
  const int position = static_cast<int>(blockIdx.x) / parts;
  await_predecessor();
  if (position >= work.tiling.jobs(a)) return;
  if (threadIdx.x == 0) {
    const KeyJob job = work.tiling.locate(a, position);
    const Range keys = work.tiling.tiles.tokens(job.tile, job.sequence.k_len);
    shared.job = {job.sequence, job.batch,
                  job.key_head, job.heads,
                  keys,         keys.size() > 0 ? job.sequence.queries_of_any(keys) : Range{0, 0}};
    if (kHasClusters && parts > 1) take_part(shared.job, Config::kShape.columns, parts);
  }
  __syncthreads();
  Differentiator<Config> differentiator(work, shared);
  differentiator.differentiate();
  if (kHasClusters && parts > 1) {
    differentiator.gather_sums(parts);
    if (own_part(parts) != 0) return;
  }
  // A dense tensor's padding is written too.
  differentiator.store(a.cu_k ? shared.job.rows.size() : a.k_tokens - shared.job.rows.begin);
}

template <class Config>
Grid grid_of(int blocks, int parts = 1) {
  constexpr int kBytes = sizeof(BackwardShared<Config>);
  static_assert(kBytes + 128 <= kLeastSharedKib * 1024, "Refining has static shared memory too");
  return {blocks * parts, Config::kShape.threads(), kBytes, 0, parts};
}

template <class Config>
void refine_rows(const Queue& queue, const BackwardWork& work) {
  const int blocks = refining_grid(queue, work, Config::kShape.threads()).blocks;
  launch<fp32_refine_kernel<Config>>(queue, grid_of<Config>(blocks), work);
}

BackwardPlan plan_work(const Queue& queue, const Backward& call) {
  const Shape keys = shape_of<kKeyShapes>(call.a);
  return {
      call,
      {keys.rows, shape_of<kQueryShapes>(call.a).rows, 0, 0, keys.blocks * queue.multiprocessors}};
}

// The blocks of a cluster that divide a tile of keys: more if that saves a tenth of the steps that
// follow each other.
int choose_parts(const Queue& queue, const Attention& a, Shape shape, int jobs) {
  constexpr int kMostParts = 8;
  constexpr int kOverheadSteps = 2;
  const int resident = shape.blocks * queue.multiprocessors;
  if (!kHasClusters || a.batch_invariant || jobs > 4 * resident) return 1;
  const int64_t steps = int64_t{a.group()} * ceil_div(a.mean_queries(), shape.columns);
  const auto cost = [&](int parts) {
    return ceil_div(jobs * parts, resident) * (ceil_div<int64_t>(steps, parts) + kOverheadSteps);
  };
  int best = 1;
  for (int parts = 2; parts <= kMostParts; parts *= 2) {
    if (10 * cost(parts) < 9 * cost(best)) best = parts;
  }
  return best;
}

Obstacle why_not(const Backward& call) {
  if (const Obstacle obstacle = backward_obstacle(call)) return obstacle;
  if (const Obstacle obstacle = layout_obstacle(call.a)) return obstacle;
  return {"d_out", alignment_obstacle(call.d_out)};
}

template <int kIndex>
void launch_all(const Queue& queue, const Backward& call, void* workspace) {
  using ByQuery = BackwardConfig<kIndex, Across::kKeys>;
  using ByKey = BackwardConfig<kIndex, Across::kQueries>;
  // Channels of zeros change no score, so only the two widest sizes need a kernel that refines.
  constexpr int kRefiner = greater<int>(kIndex, std::size(kQueryShapes) - 2);
  static_assert(ByQuery::kShape.rows <= kQueryShapes[kRefiner].threads());
  const BackwardWork work =
      plan_work(queue, call)
          .start(queue, workspace, refine_rows<BackwardConfig<kRefiner, Across::kKeys>>);
  launch<fp32_dq_kernel<ByQuery>>(queue, grid_of<ByQuery>(work.most_units()), work);
  const int jobs = work.tiling.tiles.most * call.a.k_heads;
  const int parts = choose_parts(queue, call.a, ByKey::kShape, jobs);
  launch<fp32_dk_dv_kernel<ByKey>>(queue, grid_of<ByKey>(jobs, parts), work, Divisor(parts));
}

uint64_t workspace_bytes(const BackwardTask& task) {
  return plan_work(task.queue, task.call).workspace_bytes();
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  describe(plan, ", heads %d", shape_of<kKeyShapes>(task.call.a).head_size);
}

void run(const BackwardTask& task, void* workspace) {
  with_shape<kKeyShapes>(task.call.a, [&](auto index) {
    launch_all<decltype(index)::value>(task.queue, task.call, workspace);
  });
}

}  // namespace

BackwardKernel backward() {
  return {.name = "fp32 mma.sync backward",
          .id = {FLASHATTN_KERNEL_BACKWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kFeatures + Features{Feature::kDropout, Feature::kDeterministic},
          .wants = [](const Backward& call) { return is_fp32(call.a); },
          .why_not = why_not,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::fp32
