#include "gpu/device/launch.cuh"
#include "gpu/kernels/backward/bias_tiles.cuh"
#include "gpu/kernels/general/bias_gradient.h"
#include "gpu/kernels/general/patch.cuh"

namespace flashattn::gpu::general {
namespace {

using Tiles = BiasTiles<kRows, kSpan>;

// Patches begin at whole tiles, so that a lane's sums stay with one element of d_bias.
FA_DEVICE void add_head(const BackwardWork& work, const BiasJob& job, int b, int head,
                        Panels& panels, ThreadTile& sums) {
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

FA_DEVICE void store(const Rows& d_bias, const Tiles& tiles, const BiasJob& job,
                     const ThreadTile& sums) {
  __shared__ float tile[kRows][kSpan];
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneSpan; ++c) tile[own_row(r)][own_column(c)] = sums[r][c];
  }
  __syncthreads();
  tiles.store(d_bias, job, tile);
}

__global__ void __launch_bounds__(kThreads, 1)
    bias_gradient_kernel(const __grid_constant__ BackwardWork work, const Tiles tiles) {
  __shared__ Panels panels;
  await_predecessor();
  for (int64_t number = blockIdx.x; number < tiles.jobs(); number += gridDim.x) {
    const BiasJob job = tiles.job(number);
    ThreadTile sums = {};
    for (int b = job.batch.begin; b < lesser(job.batch.end, work.call.a.batch); ++b) {
      for (int head = job.heads.begin; head < job.heads.end; ++head) {
        add_head(work, job, b, head, panels, sums);
      }
    }
    store(work.call.d_bias.rows, tiles, job, sums);
  }
}

}  // namespace

void sum_bias_gradient(const Queue& queue, const BackwardWork& work) {
  constexpr int kRounds = 64;  // of blocks, whose costs differ under a band
  const Tiles tiles(work.call);
  const auto blocks =
      static_cast<int>(lesser<int64_t>(tiles.jobs(), int64_t{kRounds} * queue.multiprocessors));
  launch<bias_gradient_kernel>(queue, {blocks, kThreads}, work, tiles);
}

}  // namespace flashattn::gpu::general
