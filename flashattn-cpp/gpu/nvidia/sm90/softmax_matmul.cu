// softmax(scores) * V on wgmma. Aligned scores come by TMA, and others as on sm80.
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/set_up.cuh"
#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"
#include "gpu/nvidia/softmax/matmul.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

using namespace matmul;

template <Type kType, int kKeys>
struct Values {
  static constexpr bool kWarpsAlone = false;

  SharedTile<kKeys, kChannels> tile;

  FA_DEVICE void load(const uint16_t* first, int64_t row_stride, int rows, int columns) {
    constexpr int kGroups = kChannels / 8;
    const auto row = static_cast<int>(threadIdx.x / kGroups);
    const auto group = static_cast<int>(threadIdx.x % kGroups);
    auto* to = reinterpret_cast<uint8_t*>(&tile.at(row, group));
    const uint16_t* from = first + (row * row_stride + 8 * group);
#pragma unroll
    for (int down = 0; down < kKeys; down += kThreads / kGroups) {
      copy_async<16>(to + down * tile.kRowBytes, from + down * row_stride,
                     row < rows - down && 8 * group < columns);
    }
  }

  FA_DEVICE static void publish() { publish_shared_accesses(); }

  // One slab's product runs while the next one's weights are made.
  template <class Weights>
  FA_DEVICE void add_to(Fragment<kChannels> (&sums)[kSlabs], const Weights& weights) const {
    PackedFragment<kKeys> packed[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < kKeys / wgmma::kDepth; ++step) {
        const auto square = weights(slab, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) packed[slab].x[4 * step + i] = square.x[i];
      }
      wgmma::start<kType>(sums[slab], packed[slab], wgmma::columns_of(tile), true);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) wgmma::finish<0>(sums[slab]);
  }
};

constexpr int kStages = 4;
constexpr int kAhead = 2;  // how many steps the loads run ahead

struct TmaParams {
  CUtensorMap scores;
  CUtensorMap v;
  SoftmaxMatmul call;
  Scale scale;
};

template <Type kScoreType, Type kType>
struct TmaShared {
  static constexpr int kKeys = RawScores<kScoreType>::kKeys;

  struct Stage {
    SharedTile<kQueries, kStepBytes / 2> scores;
    Values<kType, kKeys> values;
  };

  Stage stages[kStages];
  Ring<kStages> ring;
  QueryTile tile;

  // A warp starts to load the n-th step, once its stage is free.
  FA_DEVICE void load(const TmaParams& params, int n) {
    const SoftmaxMatmul& call = params.call;
    Stage& stage = stages[ring.stage(n)];
    ring.acquire(n);
    if (cute::elect_one_sync()) {
      ring.barrier(n).arrive_and_expect_tx(sizeof stage);
      load_rows(stage.scores, 0, params.scores,
                Corner(call.scores, tile.batch, tile.queries.begin, tile.head, n * kPanelColumns),
                ring.barrier(n), CacheHint::EVICT_NORMAL);
      load_rows(
          stage.values.tile, 0, params.v,
          Corner(call.v, tile.batch, n * kKeys, tile.head / call.group(), tile.channels.begin),
          ring.barrier(n), CacheHint::EVICT_NORMAL);
    }
    __syncwarp();
  }
};

// The loop has no __syncthreads, so one warpgroup's softmax overlaps the other's products.
template <Type kScoreType, Type kType>
__global__ void __launch_bounds__(kThreads)
    tma_matmul_kernel(const __grid_constant__ TmaParams params, const int64_t first_tile) {
  auto& shared = set_up<TmaShared<kScoreType, kType>>([&](auto& fresh) {
    fresh.tile = Tiles::locate(params.call, first_tile + blockIdx.x);
    fresh.ring.init(kWarps);
    cutlass::arch::fence_barrier_init();
  });

  const int warp = warp_index();
  const int steps =
      uniform(ceil_div(params.call.visible(shared.tile.queries.end - 1), shared.kKeys));
  WarpProduct<kScoreType, kType> product(params.call, params.scale, shared.tile);
#pragma unroll 1
  for (int n = -kAhead; n < steps; ++n) {
    if (warp == 0 && n + kAhead < steps) shared.load(params, n + kAhead);
    if (n < 0) continue;
    auto& stage = shared.stages[shared.ring.stage(n)];
    shared.ring.await(n);
    RawScores<kScoreType> scores[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      scores[slab].read(stage.scores, (warp * kSlabs + slab) * kWarpRows, product.lane());
    }
    product.add(scores, n * shared.kKeys, stage.values);
    shared.ring.release_to_tma(n);
  }
  product.store();
}

// A coordinate along the scores counts 16-bit units, in an int.
bool suits_tma(const SoftmaxMatmul& call) {
  return tma_obstacle(call.scores, call.queries) == nullptr &&
         tma_obstacle(call.v, call.keys) == nullptr && call.keys < 1 << 29;
}

void launch_tma_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  // The values of keys that no query sees may hold anything.
  const int seen = greater(call.visible(call.queries - 1), 1);
  const TmaParams params{
      make_tensor_map(call.scores, {call.batch, call.queries, call.q_heads, call.keys}, kQueries),
      make_tensor_map(call.v, {call.batch, seen, call.k_heads, call.value_size},
                      kStepBytes / bytes_of(call.scores.type)),
      call, Scale::of(call.scale)};
  online::in_grids(Tiles::count(call), [&](int64_t first, int tiles) {
    with_types(call, [&](auto scores, auto values) {
      constexpr Type kScoreType = decltype(scores)::value;
      constexpr Type kType = decltype(values)::value;
      launch_with<tma_matmul_kernel<kScoreType, kType>, TmaShared<kScoreType, kType>>(
          queue, tiles, kThreads, params, first);
    });
  });
}

void run(const MatmulTask& task, void* /*workspace*/) {
  if (suits_tma(task.call)) return launch_tma_matmul(task.queue, task.call);
  launch_matmul<Values>(task.queue, task.call);
}

}  // namespace

MatmulKernel softmax_matmul() {
  return {.name = "wgmma softmax matmul",
          .id = {FLASHATTN_KERNEL_SOFTMAX_MATMUL, FLASHATTN_INSTRUCTIONS_WGMMA},
          .why_not = matmul::why_not,
          .describe = matmul::describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
