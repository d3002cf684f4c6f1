// The general backward kernels. One holds queries and sums dq; the other holds keys and sums dk and
// dv. Each computes the scores anew, so no sum is shared among blocks and results always repeat.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/backward/coarse.cuh"
#include "gpu/kernels/general/bias_gradient.h"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/general/patch.cuh"

namespace flashattn::gpu::general {
namespace {

template <int kSpans>
FA_DEVICE void store(const Tokens& target, const ThreadTile (&sums)[kSpans]) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) target.write(sums, r, [](float x) { return x; });
}

// Calls use(patch) for each of a unit's patches that may have visible scores.
template <class Use>
FA_DEVICE void for_each_patch(const BackwardWork& work, const Unit& unit, const Use& use) {
  const Range keys = within_ranges(work.call.a, unit.sequence, unit.batch, unit.head, unit.queries,
                                   unit.sequence.keys_of_any(unit.queries));
  for (int key = keys.begin; key < keys.end; key += kSpan) {
    const Patch patch(work, unit.sequence, unit.batch, unit.head, unit.queries,
                      {key, lesser(key + kSpan, keys.end)});
    if (!patch.is_dropped()) use(patch);
  }
}

// Recomputes row_max and row_sum where lse is coarse.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    general_refine_kernel(const __grid_constant__ BackwardWork work) {
  __shared__ Panels panels;
  __shared__ SoftmaxState states[kRows];
  await_predecessor();
  for_each_coarse_unit(work, [&](int index) {
    const Unit unit = work.unit_at(index);
    SoftmaxState rows[kOwnRows];
#pragma unroll
    for (SoftmaxState& row : rows) row = SoftmaxState::empty();
    for_each_patch(work, unit, [&](const Patch& patch) { patch.measure(panels, rows); });
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      rows[r].merge_lanes(kLanes, {});
      if (lane_index() == 0) states[own_row(r)] = rows[r];
    }
    split_coarse_lse<kThreads>(work, index, unit, states);
  });
}

// One block per unit, last first: under a causal mask those take longest.
template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    general_dq_kernel(const __grid_constant__ BackwardWork work) {
  __shared__ Panels panels;
  const Attention& a = work.call.a;
  await_predecessor();
  const int index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  if (index >= work.units()) return;
  const Unit unit = work.unit_at(index);
  if (unit.queries.size() == 0) return;

  check_lists(a, unit.sequence, unit.batch, unit.head, unit.queries);
  ThreadTile dq[kSpans] = {};
  for_each_patch(work, unit, [&](const Patch& patch) {
    ThreadTile weights = {};
    ThreadTile gradients = {};
    patch.differentiate<Held::kQueries>(panels, weights, gradients);
    panels.add_weighted(dq, gradients, patch.seen_k());
  });
  store({work.call.dq, unit.batch, unit.token(0), unit.queries.size(), unit.head, a.head_size}, dq);
}

template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    general_dk_dv_kernel(const __grid_constant__ BackwardWork work) {
  __shared__ Panels panels;
  const Attention& a = work.call.a;
  await_predecessor();
  const int position = static_cast<int>(blockIdx.x);
  if (position >= work.tiling.jobs(a)) return;
  const KeyJob job = work.tiling.locate(a, position);
  const Sequence& sequence = job.sequence;
  const Range keys = work.tiling.tiles.tokens(job.tile, sequence.k_len);
  const Range queries = keys.size() > 0 ? sequence.queries_of_any(keys) : Range{0, 0};

  ThreadTile dk[kSpans] = {};
  ThreadTile dv[kSpans] = {};
  for (int head = job.heads.begin; head < job.heads.end; ++head) {
    for (int query = queries.begin; query < queries.end; query += kSpan) {
      const Patch patch(work, sequence, job.batch, head,
                        {query, lesser(query + kSpan, queries.end)}, keys);
      if (patch.is_dropped()) continue;
      ThreadTile weights = {};
      ThreadTile gradients = {};
      patch.differentiate<Held::kKeys>(panels, weights, gradients);
      panels.add_weighted(dv, weights, patch.d_out());
      panels.add_weighted(dk, gradients, patch.q());
    }
  }
  // A dense tensor's padding is written too.
  const int count = a.cu_k ? keys.size() : work.tiling.tiles.tokens(job.tile, a.k_tokens).size();
  const int first = sequence.k_start + keys.begin;
  store({work.call.dk, job.batch, first, count, job.key_head, a.head_size}, dk);
  store({work.call.dv, job.batch, first, count, job.key_head, a.value_size}, dv);
}

BackwardPlan plan_work(const Queue& queue, const Backward& call) {
  return {call, {kRows, kRows, 0, 0, kBlocksPerMultiprocessor * queue.multiprocessors}};
}

void refine_rows(const Queue& queue, const BackwardWork& work) {
  launch<general_refine_kernel>(queue, refining_grid(queue, work, kThreads), work);
}

template <int kSpans>
void launch_both(const Queue& queue, const BackwardWork& work) {
  const int units = work.most_units();
  const int jobs = work.tiling.tiles.most * work.call.a.k_heads;
  if (units > 0) launch<general_dq_kernel<kSpans>>(queue, {units, kThreads}, work);
  if (jobs > 0) launch<general_dk_dv_kernel<kSpans>>(queue, {jobs, kThreads}, work);
}

uint64_t workspace_bytes(const BackwardTask& task) {
  return plan_work(task.queue, task.call).workspace_bytes();
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  describe(plan, ", %s, tile %dx%d", name_of(task.call.a.q.type), kRows, kSpan);
}

void run(const BackwardTask& task, void* workspace) {
  const auto& [queue, call, features, queries] = task;
  const BackwardWork work = plan_work(queue, call).start(queue, workspace, refine_rows);
  if (greater(call.a.head_size, call.a.value_size) <= kFewSpans * kSpan) {
    launch_both<kFewSpans>(queue, work);
  } else {
    launch_both<kMostSpans>(queue, work);
  }
  if (call.d_bias) sum_bias_gradient(queue, work);
}

}  // namespace

BackwardKernel backward() {
  return {.name = "general GPU backward",
          .id = {FLASHATTN_KERNEL_BACKWARD},
          .accepts = kBackwardFeatures,
          .is_general = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::general
