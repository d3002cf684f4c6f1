// The wgmma forward kernel for wide heads. As in latent attention, one *scorer* warpgroup does
// Q K^T and the softmax, and two *summers* do P V, each for half of the channels.
#include "gpu/nvidia/sm90/set_up.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"
#include "gpu/nvidia/sm90/wide/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

constexpr int kThreads = 4 * 128;

// Only the last tile of a sequence may leave a block without rows. It then repeats another's.
FA_DEVICE bool has_own_rows(const LatentJob& job) {
  const int first = job.rows.first_token - job.sequence.q_start;
  return first % (kWideCluster * kWideRows) ==
         static_cast<int>(cute::block_rank_in_cluster()) * kWideRows;
}

// A tile as a descriptor has to name it. Its true address has the block's rank in the upper bits,
// which would run into the descriptor's next field.
template <class Tile>
FA_DEVICE const Tile& rankless(const Tile& tile) {
  constexpr uint32_t kOffsetBits = (1 << 18) - 1;
  return *static_cast<const Tile*>(
      __cvta_shared_to_generic(cute::cast_smem_ptr_to_uint(&tile) & kOffsetBits));
}

template <Type kType>
FA_DEVICE void score(const WideParams& params, WideShared& shared, int first_row) {
  constexpr int kRest = kHeldChannels - kHalfChannels;
  constexpr int kRestSteps = kRest / wgmma::kDepth;
  const Attention& a = params.a;
  const LatentJob& job = shared.job;
  PackedFragment<kHalfChannels> first_half;
  PackedFragment<kRest> rest;
  read_query_slab(a, job.rows, first_row, 0, 16, first_half);
  read_query_slab(a, job.rows, first_row, kHalfChannels, 16, rest);
  await_phase(shared.q_loaded, 0);

  SlabSoftmax softmax;
  const int steps = uniform(job.steps);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint32_t n = 2 * step;
    const uint32_t hidden = hidden_by_band<kWideKeys>(job, first_row, shared.first_key(step));
    Fragment<kWideKeys> scores;
    shared.k_ring.await(n);
    wgmma::start<kType>(scores, first_half,
                        wgmma::rows_of(rankless(shared.k[n % HalfRing::kBuffers])));
    shared.k_ring.await(n + 1);
    const auto keys = wgmma::rows_of(rankless(shared.k[(n + 1) % HalfRing::kBuffers]));
    wgmma::start<kType>(scores, rest, wgmma::steps_of<kRestSteps>(keys, 0), true);
    wgmma::start<kType>(scores, wgmma::rows_of(rankless(shared.q)),
                        wgmma::steps_of<keys.kSteps - kRestSteps>(keys, kRestSteps), true);
    cute::warpgroup_wait<2>();
    shared.k_ring.release(n);
    wgmma::finish<0>(scores);
    shared.k_ring.release(n + 1);

    const Rescale rescale = softmax.weigh(a, hidden, a.scale, scores);
    PackedFragment<kWideKeys> weights;
    scores.round_into<kType>(weights);
    shared.weight_ring.acquire(step);
    shared.own_factors(step) = rescale;
    shared.weights[step % 2].write(first_row, 0, weights);
    fence_async_proxy();
    arrive_once(shared.weight_ring.barrier(step));
  }
  const Rescale last = softmax.finish<false>(params, job, first_row, has_own_rows(job));
  shared.weight_ring.acquire(steps);
  shared.own_factors(steps) = last;
  arrive_once(shared.weight_ring.barrier(steps));
}

template <Type kType>
FA_DEVICE void sum(const WideParams& params, WideShared& shared, int half, int first_row) {
  const Attention& a = params.a;
  const LatentJob& job = shared.job;
  // In two parts: one instruction may not use more registers than a thread starts with.
  constexpr int kPart = kHalfChannels / 2;
  Fragment<kPart> out[2] = {};
  const int steps = uniform(job.steps);
#pragma unroll 1
  for (int step = 0;; ++step) {
    shared.weight_ring.await(step);
    const Rescale rescale = shared.own_factors(step);
    rescale_if_needed(rescale, out[0]);
    rescale_if_needed(rescale, out[1]);
    if (step == steps) break;
    const uint32_t n = 2 * step + half;
    auto& values = shared.v[n % HalfRing::kBuffers];
    shared.v_ring.await(n);
    // Rows past the sequence's end may hold NaN, and 0 * NaN is NaN.
    const int rows = uniform(job.k_len - shared.first_key(step));
    if (rows < kWideKeys) {
      if (first_row == 0) values.clear_from(rows);
      fence_async_proxy();
      cutlass::arch::NamedBarrier::sync(128, static_cast<uint32_t>(half));
    }
    const auto weights = wgmma::rows_of(rankless(shared.weights[step % 2]));
    wgmma::start<kType>(out[0], weights, wgmma::columns_of(rankless(values)), true);
    wgmma::start<kType>(out[1], weights, wgmma::columns_of(rankless(values), kPart), true);
    wgmma::finish<0>(out[0]);
    wgmma::pin(out[1]);
    shared.v_ring.release(n);
    shared.weight_ring.release(step);
  }
  const TileRows& own = job.rows;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const int channel = half * kHalfChannels + part * kPart;
    store_fragment<kType>(
        out[part], 1,
        a.out.row<uint16_t>(own.batch, own.first_token + first_row, own.first_head) + channel,
        a.out.token_stride, has_own_rows(job) ? own.count - first_row : 0, a.value_size - channel);
  }
}

FA_DEVICE void produce(const WideParams& params, WideShared& shared, int warp) {
  const Attention& a = params.a;
  if (warp == 0) load_halves(params, shared, a.k, params.k, shared.k_ring, shared.k);
  if (warp == 1) load_halves(params, shared, a.v, params.v, shared.v_ring, shared.v);
  if (warp == 2 && cute::elect_one_sync()) {
    const TileRows& rows = shared.job.rows;
    load_tile(shared.q, params.q,
              Corner(a.q, rows.batch, rows.first_token, rows.first_head, kHeldChannels),
              shared.q_loaded, CacheHint::EVICT_FIRST);
  }
  __syncwarp();
}

template <Type kType>
__global__ void __launch_bounds__(kThreads, 1)
    wide_kernel(const __grid_constant__ WideParams params) {
  auto& shared = set_up<WideShared>([&](auto& fresh) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v})
      cute::prefetch_tma_descriptor(map);
    fresh.init();
  });
  const int position = static_cast<int>(blockIdx.x) / kWideCluster;
  if (position >= params.schedule.tiling.count(params.a)) return;
  if (threadIdx.x == 0)
    shared.job = scheduled_job<kWideKeys>(params, position,
                                          cute::block_rank_in_cluster() * kWideRows, kWideRows);
  __syncthreads();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    produce(params, shared, warp);
  } else if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<168>();
    score<kType>(params, shared, warp % 4 * kWarpRows);
  } else {
    cutlass::arch::warpgroup_reg_alloc<160>();
    sum<kType>(params, shared, warp / 4 - 2, warp % 4 * kWarpRows);
  }
}

}  // namespace

void launch_wide(const Queue& queue, const WideParams& params) {
  static_assert(sizeof(WideShared) <= 227 * 1024);
  Grid grid{params.schedule.blocks * kWideCluster, kThreads, sizeof(WideShared)};
  grid.cluster = kWideCluster;
  if (params.a.q.type == Type::kFp16) return launch<wide_kernel<Type::kFp16>>(queue, grid, params);
  launch<wide_kernel<Type::kBf16>>(queue, grid, params);
}

}  // namespace flashattn::gpu::nvidia::sm90
