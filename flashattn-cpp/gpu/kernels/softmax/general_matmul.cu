// The product of a softmax with values of any type, size and strides, in fp32.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/general/panels.cuh"
#include "gpu/kernels/softmax/query_tiles.h"
#include "gpu/kernels/softmax/softmax.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu::general {
namespace {

using namespace online;

using Tiles = QueryTiles<kRows, kMaxHeadSize>;

template <int kSpans>
FA_DEVICE void multiply_tile(const SoftmaxMatmul& call, const Scale& scale, const QueryTile& tile) {
  __shared__ Panels panels;
  const Range queries = tile.queries;
  const Tokens scores(call.scores, tile.batch, queries.begin, queries.size(), tile.head, call.keys);
  const int end = call.visible(queries.end - 1);
  SoftmaxState states[kOwnRows];
  for (SoftmaxState& row : states) row = SoftmaxState::empty();
  ThreadTile sums[kSpans] = {};

  for (int first_key = 0; first_key < end; first_key += kSpan) {
    ThreadTile x;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int query = queries.begin + own_row(r);
      const int visible = query < queries.end ? call.visible(query) : 0;
      float own_max = -kInfinity;
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const int key = first_key + own_column(c);
        x[r][c] = key < visible ? scores.read(own_row(r), key) * scale.sign : -kInfinity;
        own_max = fmaxf(own_max, x[r][c]);
      }
      const float factor = states[r].raise(max_across<kLanes>(own_max), scale);
      states[r].weigh(x[r], scale);
#pragma unroll
      for (ThreadTile& span : sums) {
        for (float& sum : span[r]) sum *= factor;
      }
    }
    panels.add_weighted(sums, x,
                        Tokens(call.v, tile.batch, first_key, lesser(kSpan, end - first_key),
                               tile.head / call.group(), call.value_size));
  }

  const Tokens out(call.out, tile.batch, queries.begin, queries.size(), tile.head, call.value_size);
  const Tokens lse(call.lse, tile.batch, queries.begin, queries.size(), tile.head,
                   call.lse.data != nullptr ? 1 : 0);
  const ThreadTile one_span[1] = {};
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const SoftmaxState row{states[r].row_max, sum_across<kLanes>(states[r].row_sum)};
    out.write(sums, r, [&](float x) { return row.row_sum == 0 ? 0.0F : x * row.normaliser(); });
    lse.write(one_span, r, [&](float) { return row.lse(scale); });
  }
}

template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    general_matmul_kernel(const __grid_constant__ SoftmaxMatmul call, const Scale scale,
                          const int64_t first_tile) {
  await_predecessor();
  multiply_tile<kSpans>(call, scale, Tiles::locate(call, first_tile + blockIdx.x));
}

void describe_variant(const MatmulTask& task, flashattn_plan& plan) {
  describe(plan, ", %s, tile %dx%d", name_of(task.call.v.type), kRows, kSpan);
}

void run(const MatmulTask& task, void* /*workspace*/) {
  const Queue& queue = task.queue;
  const SoftmaxMatmul& call = task.call;
  const Scale scale = Scale::of(call.scale);
  in_grids(Tiles::count(call), [&](int64_t first, int tiles) {
    if (call.value_size <= kFewSpans * kSpan) {
      launch<general_matmul_kernel<kFewSpans>>(queue, {tiles, kThreads}, call, scale, first);
    } else {
      launch<general_matmul_kernel<kMostSpans>>(queue, {tiles, kThreads}, call, scale, first);
    }
  });
}

}  // namespace

MatmulKernel softmax_matmul() {
  return {.name = "general GPU softmax matmul",
          .id = {FLASHATTN_KERNEL_SOFTMAX_MATMUL},
          .accepts = {Feature::kFp32},
          .is_general = true,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::general
