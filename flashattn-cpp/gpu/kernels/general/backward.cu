// The general backward kernels. One holds queries and sums dq; the other holds keys and sums dk and
// dv. Each computes the scores anew, so no sum is shared among blocks and results always repeat.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/backward/coarse.cuh"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/general/panels.cuh"
#include "gpu/kernels/general/scoring.cuh"

namespace flashattn::gpu::general {
namespace {

// Which of the two stays in a block's rows. The other streams through the columns.
enum class Held { kQueries, kKeys };

// A tile of the score matrix: some queries of one head by some keys, all of which exist.
class Patch {
 public:
  FA_DEVICE Patch(const BackwardWork& work, const Sequence& sequence, int b, int head,
                  Range queries, Range keys)
      : work_(work),
        sequence_(sequence),
        batch_(b),
        head_(head),
        queries_(queries),
        keys_(keys),
        scoring_(work.call.a, sequence, b, head) {}

  FA_DEVICE Tokens q() const { return of_queries(work_.call.a.q, work_.call.a.head_size); }
  FA_DEVICE Tokens d_out() const { return of_queries(work_.call.d_out, work_.call.a.value_size); }
  FA_DEVICE Tokens k() const { return of_keys(work_.call.a.k, work_.call.a.head_size); }
  FA_DEVICE Tokens v() const { return of_keys(work_.call.a.v, work_.call.a.value_size); }

  FA_DEVICE bool is_dropped() const {
    return keeps_none(work_.call.a, batch_, head_, queries_, keys_);
  }

  // Adds the scores to the states of the warp's queries, each lane for its own keys.
  FA_DEVICE void measure(Panels& panels, SoftmaxState (&rows)[kOwnRows]) const {
    ThreadTile products = {};
    panels.add_products(products, q(), k());
    for_each_score<Held::kQueries>(products, [&](int r, int /*c*/, int /*query*/, int /*key*/,
                                                 Score x) { rows[r].merge({x.value, 1}, {}); });
  }

  // Computes P after dropout in `weights`, and dS in `gradients`. Both start as zeros.
  template <Held kHeld>
  FA_DEVICE void differentiate(Panels& panels, ThreadTile& weights, ThreadTile& gradients) const {
    constexpr bool kByQuery = kHeld == Held::kQueries;
    panels.add_products(weights, kByQuery ? q() : k(), kByQuery ? k() : q());
    panels.add_products(gradients, kByQuery ? d_out() : v(), kByQuery ? v() : d_out());
    for_each_score<kHeld>(weights, [&](int r, int c, int query, int key, Score x) {
      if (x.hidden()) {
        weights[r][c] = gradients[r][c] = 0;
        return;
      }
      const int64_t unit = work_.unit(work_.tiling.blocks.first(batch_) + query / kRows, head_);
      const float p = x.probability(work_.split_lse_of(unit)[query % kRows]);
      const float delta = work_.terms_of(unit)[kRows + query % kRows];
      const float gain = scoring_.drops(query, key) ? 0.0F : work_.call.a.dropout.gain;
      weights[r][c] = p * gain;
      gradients[r][c] = p * x.derivative * (gradients[r][c] * gain - delta);
    });
  }

 private:
  // Calls use(r, c, query, key, score) for each of the lane's products.
  template <Held kHeld, class Use>
  FA_DEVICE void for_each_score(const ThreadTile& products, const Use& use) const {
    constexpr bool kByQuery = kHeld == Held::kQueries;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const Range rows = kByQuery ? queries_ : keys_;
      const int row = rows.begin + own_row(r);
      Range visible{0, 0};
      if (row < rows.end) visible = kByQuery ? sequence_.keys_of(row) : sequence_.queries_of(row);
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const int column = (kByQuery ? keys_ : queries_).begin + own_column(c);
        const int query = kByQuery ? row : column;
        const int key = kByQuery ? column : row;
        use(r, c, query, key,
            visible.contains(column) ? scoring_.score(query, key, products[r][c]) : Score{});
      }
    }
  }

  FA_DEVICE Tokens of_queries(const Rows& t, int channels) const {
    return {t, batch_, sequence_.q_start + queries_.begin, queries_.size(), head_, channels};
  }

  FA_DEVICE Tokens of_keys(const Rows& t, int channels) const {
    const int head = head_ / work_.call.a.group();
    return {t, batch_, sequence_.k_start + keys_.begin, keys_.size(), head, channels};
  }

  const BackwardWork& work_;
  const Sequence& sequence_;
  const int batch_;
  const int head_;
  const Range queries_;
  const Range keys_;
  const Scoring scoring_;
};

template <int kSpans>
FA_DEVICE void store(const Tokens& target, const ThreadTile (&sums)[kSpans]) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) target.write(sums, r, [](float x) { return x; });
}

// Calls use(patch) for each of a unit's patches that may have visible scores.
template <class Use>
FA_DEVICE void for_each_patch(const BackwardWork& work, const Unit& unit, const Use& use) {
  const Range keys = unit.sequence.keys_of_any(unit.queries);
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
    panels.add_weighted(dq, gradients, patch.k());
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
}

}  // namespace

BackwardKernel backward() {
  return {.name = "general GPU backward",
          .id = {FLASHATTN_KERNEL_BACKWARD},
          .accepts = kBasicFeatures + kScoreFeatures +
                     Features{Feature::kFp32, Feature::kDropout, Feature::kDeterministic},
          .is_general = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::general
