// A round's first kernel. A job is a tile of keys and a unit of queries: it computes their P and dS
// from K Q^T and V dO^T, and stores them.
#include "gpu/nvidia/backward/key_rows.cuh"
#include "gpu/nvidia/wide/backward/pipeline.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kSlabs = 2;
constexpr int kThreads = 256;

struct ScoreJob : KeyJob {
  int unit;
  int block;
  bool exists;
};

struct ScoresShared {
  ProductStages stages;
  float terms[2 * kWideSide];  // lse, then deltas
  ScoreJob jobs[2];
};

template <Type kType>
FA_DEVICE bool describe_job(const WideRound& round, int position, ScoreJob& job) {
  const BackwardWork& work = round.work;
  const Attention& a = work.call.a;
  job.unit = position / round.tiles.size();
  job.tile = round.tiles.begin + position % round.tiles.size();
  const Unit unit = work.unit_at(job.unit);
  if (unit.queries.size() == 0 ||
      !work.tiling.tiles_of(unit.sequence, unit.block).contains(job.tile))
    return false;
  job.batch = unit.batch;
  job.key_head = unit.head / a.group();
  job.sequence = unit.sequence;
  job.heads = {unit.head, unit.head + 1};
  job.block = unit.block;
  job.first_block = work.tiling.blocks.first(unit.batch);
  if (kType == Type::kFp16) job.gain = work.magnitudes_of(job.batch, job.key_head).gain(a.dropout);
  return true;
}

template <Type kType, bool kFeatured>
FA_DEVICE void store_scores(const WideRound& round, ScoresShared& shared, const ScoreJob& job) {
  const BackwardWork& work = round.work;
  const Attention& a = work.call.a;
  const int key = job.tile * kWideSide;
  const int query = job.block * kWideSide;
  const int head = job.heads.begin;
  copy_async<4>(shared.terms + threadIdx.x, work.terms_of(job.unit) + threadIdx.x, true);

  const Sequence& s = job.sequence;
  const auto sources_of = [&](const Rows& keys, const Rows& queries, int channels) {
    return StageSources{{row_of(keys, job.batch, s.k_start + key, job.key_head), keys.token_stride,
                         s.k_len - key, channels},
                        {row_of(queries, job.batch, s.q_start + query, head), queries.token_stride,
                         s.q_len - query, channels}};
  };
  const auto next = [&, at = sources_of(a.k, a.q, a.head_size)]() mutable {
    if (at.left.columns <= 0) at = sources_of(a.v, work.call.d_out, a.value_size);
    const StageSources now = at;
    at.left.first += kStageDepth;
    at.right.first += kStageDepth;
    at.right.columns = at.left.columns -= kStageDepth;
    return now;
  };
  const int head_steps = ceil_div(a.head_size, kStageDepth);
  const int value_steps = ceil_div(a.value_size, kStageDepth);
  ProductPipeline<kType, kSlabs, Over::kColumns, Over::kColumns, std::decay_t<decltype(next)>>
      products(shared.stages, head_steps + value_steps, next);
  static_assert(products.kThreads == kThreads && kThreads == 2 * kWideSide);

  const int row = products.row();
  const int column = products.column();
  Fragment<products.kColumns> scores[kSlabs] = {};
  Fragment<products.kColumns> gradients[kSlabs] = {};
  products.add(scores, head_steps);
  products.add(gradients, value_steps);

  const auto at = QueryColumns::of(head, query + column, shared.terms + column,
                                   shared.terms + kWideSide + column, /*plain=*/true);
  StoredScores& stored = round.scores_of(job.unit, job.tile);
  const auto finish = [&](int slab) {
    const KeyRows<kType, kFeatured> rows(work, job, key + row + slab * kWarpRows);
    rows.begin(scores[slab], at);
    rows.finish(scores[slab], gradients[slab], at);
    const int first = (row + slab * kWarpRows) * kWideSide + column;
    store_fragment<kType>(scores[slab], 1, stored.weights + first, kWideSide, kWarpRows, kWideSide);
    store_fragment<kType>(gradients[slab], 1, stored.gradients + first, kWideSide, kWarpRows,
                          kWideSide);
  };
  finish(0);
  finish(1);
}

template <Type kType, bool kFeatured>
__global__ void __launch_bounds__(kThreads, 1)
    wide_scores_kernel(const __grid_constant__ WideRound round) {
  auto& shared = *dynamic_shared<ScoresShared>();
  await_predecessor();
  for_each_job<0>(
      round, round.work.units() * round.tiles.size(), shared.jobs,
      [&](int position, ScoreJob& job) { return describe_job<kType>(round, position, job); },
      [&](const ScoreJob& job) { store_scores<kType, kFeatured>(round, shared, job); });
}

template <Type kType>
void launch_of_type(const Queue& queue, const WideRound& round) {
  static_assert(sizeof(ScoresShared) <= kLeastSharedKib * 1024);
  const Grid grid{queue.multiprocessors, kThreads, sizeof(ScoresShared)};
  if (round.work.call.a.is_featured())
    return launch<wide_scores_kernel<kType, true>>(queue, grid, round);
  launch<wide_scores_kernel<kType, false>>(queue, grid, round);
}

}  // namespace

void launch_scores(const Queue& queue, const WideRound& round) {
  if (round.work.call.a.q.type == Type::kFp16) return launch_of_type<Type::kFp16>(queue, round);
  launch_of_type<Type::kBf16>(queue, round);
}

}  // namespace flashattn::gpu::nvidia
