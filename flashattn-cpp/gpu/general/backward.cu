// The general backward kernels. One holds queries and sums dq; the other holds keys and sums dk and
// dv. Each computes the scores anew, so no sum is shared among blocks and results always repeat.
#include "gpu/backward/work.h"
#include "gpu/general.h"
#include "gpu/general/panels.cuh"
#include "gpu/general/scoring.cuh"
#include "gpu/launch.cuh"

namespace flashattn::gpu {
namespace general {
namespace {

// What a block has in the rows of its products. The other kind passes through the columns.
enum class Held { kQueries, kKeys };

// Some queries of one head and some keys, all of which exist.
class Patch {
 public:
  FA_DEVICE Patch(const BackwardWork& work, const Sequence& sequence, int b, int head,
                  Range queries, Range keys)
      : work_(work), sequence_(sequence), batch_(b), head_(head), queries_(queries), keys_(keys) {}

  FA_DEVICE Tokens q() const { return of_queries(work_.call.a.q, work_.call.a.head_size); }
  FA_DEVICE Tokens d_out() const { return of_queries(work_.call.d_out, work_.call.a.value_size); }
  FA_DEVICE Tokens k() const { return of_keys(work_.call.a.k, work_.call.a.head_size); }
  FA_DEVICE Tokens v() const { return of_keys(work_.call.a.v, work_.call.a.value_size); }

  FA_DEVICE bool is_dropped() const {
    return keeps_none(work_.call.a, batch_, head_, queries_, keys_);
  }

  // Adds to zeros the weights that the output gave to v, and the gradients of q * k^T.
  template <Held kHeld>
  FA_DEVICE void differentiate(Panels& panels, Share& weights, Share& gradients) const {
    constexpr bool kByQuery = kHeld == Held::kQueries;
    const Attention& a = work_.call.a;
    panels.add_products(weights, kByQuery ? q() : k(), kByQuery ? k() : q());
    panels.add_products(gradients, kByQuery ? d_out() : v(), kByQuery ? v() : d_out());
    const Scoring scoring(a, sequence_, batch_, head_);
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
        const Score x =
            visible.contains(column) ? scoring.score(query, key, weights[r][c]) : Score{};
        if (x.hidden()) {
          weights[r][c] = gradients[r][c] = 0;
          continue;
        }
        const float p = x.probability(*a.lse.row<float>(batch_, sequence_.q_start + query, head_));
        const float gain = scoring.drops(query, key) ? 0.0F : a.dropout.gain;
        weights[r][c] = p * gain;
        gradients[r][c] = p * x.slope * (gradients[r][c] * gain - delta(query));
      }
    }
  }

 private:
  FA_DEVICE Tokens of_queries(const Rows& t, int channels) const {
    return {t, batch_, sequence_.q_start + queries_.begin, queries_.size(), head_, channels};
  }

  FA_DEVICE Tokens of_keys(const Rows& t, int channels) const {
    const int head = head_ / work_.call.a.group();
    return {t, batch_, sequence_.k_start + keys_.begin, keys_.size(), head, channels};
  }

  // The query's sum of d_out * out, less d_lse.
  FA_DEVICE float delta(int query) const {
    const int64_t unit = work_.unit(work_.tiling.blocks.first(batch_) + query / kRows, head_);
    return work_.row_terms[(2 * unit + 1) * kRows + query % kRows];
  }

  const BackwardWork& work_;
  const Sequence& sequence_;
  const int batch_;
  const int head_;
  const Range queries_;
  const Range keys_;
};

template <int kSpans>
FA_DEVICE void store(const Tokens& target, const Share (&sums)[kSpans]) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) target.write(sums, r, [](float x) { return x; });
}

// A block takes a unit. The last go first: under a causal mask they take longest.
template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    general_dq_kernel(const __grid_constant__ BackwardWork work) {
  __shared__ Panels panels;
  const Attention& a = work.call.a;
  const Pieces& blocks = work.tiling.blocks;
  await_predecessor();
  const int unit = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = unit % a.q_heads;
  const int block = unit / a.q_heads;
  if (block >= blocks.first(a.batch)) return;
  const int b = blocks.sequence_of(block, a.batch);
  const Sequence sequence = work.tiling.sequence(a, b);
  const Range queries = blocks.tokens(block - blocks.first(b), sequence.q_len);
  if (queries.size() == 0) return;

  check_lists(a, sequence, b, head, queries);
  Share dq[kSpans] = {};
  const Range keys = sequence.keys_of_any(queries);
  for (int key = keys.begin; key < keys.end; key += kSpan) {
    const Patch patch(work, sequence, b, head, queries, {key, lesser(key + kSpan, keys.end)});
    if (patch.is_dropped()) continue;
    Share weights = {};
    Share gradients = {};
    patch.differentiate<Held::kQueries>(panels, weights, gradients);
    panels.add_weighted(dq, gradients, patch.k());
  }
  store({work.call.dq, b, sequence.q_start + queries.begin, queries.size(), head, a.head_size}, dq);
}

// A block takes a job.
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

  Share dk[kSpans] = {};
  Share dv[kSpans] = {};
  for (int head = job.heads.begin; head < job.heads.end; ++head) {
    for (int query = queries.begin; query < queries.end; query += kSpan) {
      const Patch patch(work, sequence, job.batch, head,
                        {query, lesser(query + kSpan, queries.end)}, keys);
      if (patch.is_dropped()) continue;
      Share weights = {};
      Share gradients = {};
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

template <int kSpans>
void launch_both(const Queue& queue, const BackwardWork& work) {
  const int units = work.tiling.blocks.most * work.call.a.q_heads;
  const int jobs = work.tiling.tiles.most * work.call.a.k_heads;
  if (units > 0) launch<general_dq_kernel<kSpans>>(queue, {units, kThreads}, work);
  if (jobs > 0) launch<general_dk_dv_kernel<kSpans>>(queue, {jobs, kThreads}, work);
}

}  // namespace
}  // namespace general

void plan_general_backward(const Queue& queue, const Backward& call, flashattn_plan& plan) {
  using namespace general;
  add_kernel(plan, plan_work(queue, call).workspace_bytes(),
             "general GPU backward kernel, %s, tile %dx%d", name_of(call.a.q.type), kRows, kSpan);
}

void run_general_backward(const Queue& queue, const Backward& call, Workspace workspace) {
  using namespace general;
  const BackwardWork work = plan_work(queue, call).start(queue, workspace);
  if (greater(call.a.head_size, call.a.value_size) <= kFewSpans * kSpan) {
    launch_both<kFewSpans>(queue, work);
  } else {
    launch_both<kMostSpans>(queue, work);
  }
}

}  // namespace flashattn::gpu
