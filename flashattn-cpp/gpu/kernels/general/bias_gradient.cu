// A block owns a tile of d_bias, and visits in turn each patch of scores that the tile is broadcast
// to. So no sum is shared among blocks, and results always repeat.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/general/bias_gradient.h"
#include "gpu/kernels/general/patch.cuh"

namespace flashattn::gpu::general {
namespace {

// An axis of the scores, cut into the tiles of d_bias.
struct Axis {
  int size;    // in d_bias
  int scores;  // in the call, at most
  int tile;

  FA_INLINE bool is_summed() const { return size == 1; }
  FA_INLINE int tiles() const { return ceil_div(size, tile); }

  // Takes this axis's digit off a job's number, and returns the scores that the job visits.
  FA_INLINE Range take(int64_t& job) const {
    const int first = static_cast<int>(job % tiles()) * tile;
    job /= tiles();
    return {first, is_summed() ? scores : lesser(first + tile, size)};
  }
};

struct Axes {
  Axis batch, heads, queries, keys;

  FA_INLINE int64_t jobs() const {
    return int64_t{batch.tiles()} * heads.tiles() * queries.tiles() * keys.tiles();
  }
};

struct Job {
  Range batch, heads, queries, keys;
};

// Patches begin at whole tiles, so that a lane's sums stay with one element of d_bias.
FA_DEVICE void add_head(const BackwardWork& work, const Job& job, int b, int head, Panels& panels,
                        ThreadTile& sums) {
  const Sequence sequence = work.tiling.sequence(work.call.a, b);
  const int last_query = lesser(job.queries.end, sequence.q_len);
  for (int query = job.queries.begin; query < last_query; query += kRows) {
    const Range queries{query, lesser(query + kRows, last_query)};
    const Range keys = overlap(job.keys, sequence.keys_of_any(queries));
    if (keys.size() == 0) continue;
    for (int key = keys.begin / kSpan * kSpan; key < keys.end; key += kSpan) {
      const Patch patch(work, sequence, b, head, queries, {key, lesser(key + kSpan, keys.end)});
      if (patch.is_dropped()) continue;
      ThreadTile weights = {};
      ThreadTile gradients = {};
      patch.differentiate<Held::kQueries, /*kOfBias=*/true>(panels, weights, gradients);
      add(sums, gradients);
    }
  }
}

// Sums the tile along the axes on which d_bias has one element, and writes it.
FA_DEVICE void store(const Rows& d_bias, const Axes& axes, const Job& job, const ThreadTile& sums) {
  __shared__ float tile[kRows][kSpan];
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneSpan; ++c) tile[own_row(r)][own_column(c)] = sums[r][c];
  }
  __syncthreads();
  const int rows = axes.queries.is_summed() ? 1 : job.queries.size();
  const int columns = axes.keys.is_summed() ? 1 : job.keys.size();
  for (auto i = static_cast<int>(threadIdx.x); i < rows * columns; i += kThreads) {
    const int row = i / columns;
    const int column = i % columns;
    float sum = 0;
    for (int r = row; r < (axes.queries.is_summed() ? kRows : row + 1); ++r) {
      for (int c = column; c < (axes.keys.is_summed() ? kSpan : column + 1); ++c) sum += tile[r][c];
    }
    float* const to = d_bias.row<float>(job.batch.begin, job.queries.begin + row, job.heads.begin);
    to[(job.keys.begin + column) * d_bias.channel_stride] = sum;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    bias_gradient_kernel(const __grid_constant__ BackwardWork work, const Axes axes) {
  __shared__ Panels panels;
  await_predecessor();
  for (int64_t number = blockIdx.x; number < axes.jobs(); number += gridDim.x) {
    int64_t digits = number;
    Job job;
    job.keys = axes.keys.take(digits);
    job.queries = axes.queries.take(digits);
    job.heads = axes.heads.take(digits);
    job.batch = axes.batch.take(digits);
    ThreadTile sums = {};
    for (int b = job.batch.begin; b < lesser(job.batch.end, axes.batch.scores); ++b) {
      for (int head = job.heads.begin; head < job.heads.end; ++head) {
        add_head(work, job, b, head, panels, sums);
      }
    }
    store(work.call.d_bias.rows, axes, job, sums);
  }
}

}  // namespace

void sum_bias_gradient(const Queue& queue, const BackwardWork& work) {
  constexpr int kRounds = 64;  // of blocks, whose costs differ under a band
  const Attention& a = work.call.a;
  const BiasSums& d_bias = work.call.d_bias;
  const Axes axes{{d_bias.sequences, a.batch, 1},
                  {d_bias.heads, a.q_heads, 1},
                  {d_bias.queries, a.q_tokens, kRows},
                  {d_bias.keys, a.k_tokens, kSpan}};
  const auto blocks =
      static_cast<int>(lesser<int64_t>(axes.jobs(), int64_t{kRounds} * queue.multiprocessors));
  launch<bias_gradient_kernel>(queue, {blocks, kThreads}, work, axes);
}

}  // namespace flashattn::gpu::general
