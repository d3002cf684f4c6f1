// A round's second kernel. A job sums a strip of channels: of a tile's dk or dv, over all queries
// and heads that see it, or of a unit's dq, over the round's tiles. Every sum has a fixed order.
#include "gpu/nvidia/backward/sums.cuh"
#include "gpu/nvidia/wide/backward/pipeline.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kSlabs = 4;
constexpr int kThreads = 128;
constexpr int kResident = 2;                      // blocks on a multiprocessor, at most
constexpr int kHalves = kWideSide / kStageDepth;  // the steps of a StoredScores

enum class Gradient { kKeys, kValues, kQueries };

struct GradientJob {
  Gradient gradient;
  int channel;
  int batch;
  int key_head;
  Sequence sequence;
  int first_block;  // the number of the sequence's first in the batch
  Range heads;
  Range blocks;
  Range tiles;
  Turn turn;  // of dq, among the rounds
  bool exists;
};

struct GradientsShared {
  ProductStages stages;
  GradientJob jobs[2];
};

// The jobs of dk and dv come first, as they are the longest. So do earlier tiles, if causal.
FA_DEVICE int key_jobs(const WideRound& round) {
  const Attention& a = round.work.call.a;
  return round.tiles.size() * a.batch * a.k_heads * key_strips(a);
}

FA_DEVICE bool describe_key_job(const WideRound& round, int position, GradientJob& job) {
  const Attention& a = round.work.call.a;
  const BackwardTiling& tiling = round.work.tiling;
  const int strip = position % key_strips(a);
  const int column = position / key_strips(a) % (a.batch * a.k_heads);
  const int tile = round.tiles.begin + position / key_strips(a) / (a.batch * a.k_heads);
  const int b = column / a.k_heads;
  if (tile >= tiling.tiles.first(b + 1) - tiling.tiles.first(b)) return false;
  const int value_strip = strip - strips_of(a.head_size);
  const int key_head = column % a.k_heads;
  const Sequence s = tiling.sequence(a, b);
  const Range keys = tiling.tiles.tokens(tile, s.k_len);
  job = {value_strip < 0 ? Gradient::kKeys : Gradient::kValues,
         (value_strip < 0 ? strip : value_strip) * kWideSide,
         b,
         key_head,
         s,
         tiling.blocks.first(b),
         {key_head * a.group(), (key_head + 1) * a.group()},
         tiling.blocks.holding(keys.size() > 0 ? s.queries_of_any(keys) : Range{0, 0}),
         {tile, tile + 1}};
  return true;
}

FA_DEVICE bool describe_query_job(const WideRound& round, int position, GradientJob& job) {
  const BackwardWork& work = round.work;
  const int strips = strips_of(work.call.a.head_size);
  const Unit unit = work.unit_at(position / strips);
  if (unit.queries.size() == 0) return false;
  const Range all = work.tiling.tiles_of(unit.sequence, unit.block);
  const Range tiles = overlap(all, round.tiles);
  job = {Gradient::kQueries,
         position % strips * kWideSide,
         unit.batch,
         unit.head / work.call.a.group(),
         unit.sequence,
         work.tiling.blocks.first(unit.batch),
         {unit.head, unit.head + 1},
         {unit.block, unit.block + 1},
         tiles,
         {tiles.begin == all.begin, tiles.end == all.end}};
  return tiles.size() > 0;
}

template <Type kType>
FA_DEVICE float factor_of(const BackwardWork& work, const GradientJob& job) {
  const Attention& a = work.call.a;
  if (job.gradient == Gradient::kValues) return a.dropout.gain;
  return gradient_factor<kType>(
      a, kType == Type::kFp16 ? work.magnitudes_of(job.batch, job.key_head).gain(a.dropout) : 1);
}

// dv = P^T * d_out, or dk = dS^T * q.
template <Type kType>
FA_DEVICE void sum_keys(const WideRound& round, ProductStages& stages, const GradientJob& job) {
  const BackwardWork& work = round.work;
  const Attention& a = work.call.a;
  const bool of_values = job.gradient == Gradient::kValues;
  const Rows& source = of_values ? work.call.d_out : a.q;
  const int channels = (of_values ? a.value_size : a.head_size) - job.channel;
  const int tile = job.tiles.begin;
  const Sequence& s = job.sequence;
  // From the last block to the first, so that the jobs of all tiles read the same queries together.
  const auto next = [&, block = job.blocks.end - 1, head = job.heads.begin, half = 0]() mutable {
    const StoredScores& stored = round.scores_of(work.unit(job.first_block + block, head), tile);
    const int query = block * kWideSide + half * kStageDepth;
    const StageSources now{{(of_values ? stored.weights : stored.gradients) + half * kStageDepth,
                            kWideSide, kWideSide, kStageDepth},
                           {row_of(source, job.batch, s.q_start + query, head) + job.channel,
                            source.token_stride, s.q_len - query, channels}};
    half = (half + 1) % kHalves;
    head += half == 0;
    block -= head == job.heads.end;
    head = head == job.heads.end ? job.heads.begin : head;
    return now;
  };
  const int steps = uniform(job.blocks.size() * job.heads.size() * kHalves);
  ProductPipeline<kType, kSlabs, Over::kColumns, Over::kRows, std::decay_t<decltype(next)>>
      products(stages, steps, next);
  static_assert(products.kThreads == kThreads);
  Fragment<products.kColumns> sums[kSlabs] = {};
  products.add(sums, steps);

  const Rows& target = of_values ? work.call.dv : work.call.dk;
  const float factor = factor_of<kType>(work, job);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int key = tile * kWideSide + products.row() + slab * kWarpRows;
    store_fragment<kType>(
        sums[slab], factor,
        row_of(target, job.batch, s.k_start + key, job.key_head) + job.channel + products.column(),
        target.token_stride, (a.cu_k ? s.k_len : a.k_tokens) - key, channels - products.column());
  }
}

// dq += dS * k.
template <Type kType>
FA_DEVICE void sum_queries(const WideRound& round, ProductStages& stages, const GradientJob& job) {
  const BackwardWork& work = round.work;
  const Attention& a = work.call.a;
  const int channels = a.head_size - job.channel;
  const int64_t unit = work.unit(job.first_block + job.blocks.begin, job.heads.begin);
  const Sequence& s = job.sequence;
  const auto next = [&, first = job.tiles.begin * kWideSide]() mutable {
    const int key = first;
    first += kStageDepth;
    return StageSources{
        {round.scores_of(unit, key / kWideSide).gradients + key % kWideSide * kWideSide, kWideSide,
         kStageDepth, kWideSide},
        {row_of(a.k, job.batch, s.k_start + key, job.key_head) + job.channel, a.k.token_stride,
         s.k_len - key, channels}};
  };
  const int steps = uniform(job.tiles.size() * kHalves);
  ProductPipeline<kType, kSlabs, Over::kRows, Over::kRows, std::decay_t<decltype(next)>> products(
      stages, steps, next);
  Fragment<products.kColumns> sums[kSlabs] = {};
  products.add(sums, steps);

  const Turn turn{uniform(job.turn.first) != 0, uniform(job.turn.last) != 0};
  const int column = products.column();
  float* const strip =
      round.query_sums + (unit * strips_of(a.head_size) * kWideSide + job.channel) * kWideSide;
  const float factor = factor_of<kType>(work, job);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int row = products.row() + slab * kWarpRows;
    const int query = job.blocks.begin * kWideSide + row;
    contribute(sums[slab], strip + row * kWideSide + kWarpRows * column, turn, channels - column);
    if (turn.last) {
      store_fragment<kType>(sums[slab], factor,
                            row_of(work.call.dq, job.batch, s.q_start + query, job.heads.begin) +
                                job.channel + column,
                            work.call.dq.token_stride, s.q_len - query, channels - column);
    }
  }
}

template <Type kType>
__global__ void __launch_bounds__(kThreads, kResident)
    wide_gradients_kernel(const __grid_constant__ WideRound round) {
  auto& shared = *dynamic_shared<GradientsShared>();
  await_predecessor();
  const int first = key_jobs(round);
  for_each_job<1>(
      round, first + round.work.units() * strips_of(round.work.call.a.head_size), shared.jobs,
      [&](int position, GradientJob& job) {
        return position < first ? describe_key_job(round, position, job)
                                : describe_query_job(round, position - first, job);
      },
      [&](const GradientJob& job) {
        if (job.gradient == Gradient::kQueries)
          return sum_queries<kType>(round, shared.stages, job);
        sum_keys<kType>(round, shared.stages, job);
      });
}

}  // namespace

void launch_gradients(const Queue& queue, const WideRound& round) {
  constexpr int kSharedBytes = sizeof(GradientsShared);
  static_assert(kSharedBytes <= kLeastSharedKib * 1024);
  const Grid grid{queue.multiprocessors * blocks_that_fit(queue, kSharedBytes, kResident), kThreads,
                  kSharedBytes};
  if (round.work.call.a.q.type == Type::kFp16)
    return launch<wide_gradients_kernel<Type::kFp16>>(queue, grid, round);
  launch<wide_gradients_kernel<Type::kBf16>>(queue, grid, round);
}

}  // namespace flashattn::gpu::nvidia
