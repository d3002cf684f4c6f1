// The main loops for many rows. Each slab's *scorer* warp does Q K^T and the softmax of a step,
// while the *summers* do the previous step's P V, each for some channels of all slabs. The summers
// also load. A step's one barrier lies before its softmax, so that P V fills the tensor cores then.
#pragma once

#include "gpu/nvidia/wide/loader.cuh"

namespace flashattn::gpu::nvidia {

// The two roles reach it from different code, which __syncthreads does not allow.
template <class Config>
FA_DEVICE void sync_roles() {
  asm volatile("bar.sync 1, %0;" ::"n"(Config::kThreads) : "memory");
}

FA_DEVICE int steps_of(const LatentJob& job) {
  return uniform(ceil_div(job.keys.size(), kWideStepKeys));
}

// Keys have the first two buffers and values the other three, or each one more if the loads run a
// step further ahead. Steps count from -1.
FA_DEVICE int key_buffer(const WideParams& params, unsigned step) {
  return params.loads_early ? step % 3 : step % 2;
}

FA_DEVICE int value_buffer(const WideParams& params, int step) {
  const unsigned n = step + 1;
  return params.loads_early ? 3 + n % 4 : 2 + n % 3;
}

template <class Config>
FA_DEVICE void score_slab(const WideParams& params, WideShared<Config>& shared, int slab) {
  constexpr Type kType = Config::kOperand;
  constexpr int kHeld = Config::kHeadSize - kWideSpareChannels;
  const Attention& a = params.a;
  const LatentJob& job = shared.job;
  PackedFragment<kHeld> held;
  PackedFragment<kWideSpareChannels> spare;
  read_query_slab(a, job.rows, slab * kWarpRows, kHeld, 16, spare);
  read_query_slab(a, job.rows, slab * kWarpRows, 0, 16, held);
#pragma unroll
  for (int i = 0; i < kWideSpareChannels / 4; i += 4)
    shared.queries[slab][i / 4][lane_index()] = {spare.x[i], spare.x[i + 1], spare.x[i + 2],
                                                 spare.x[i + 3]};
  SlabSoftmax softmax;
  const int steps = steps_of(job);
  sync_roles<Config>();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int lane = lane_index();
    const auto keys = right<Over::kColumns>(shared.buffer(key_buffer(params, step)), lane);
    // Two sums, since each product waits for the one before it.
    Fragment<kWideStepKeys> sums[2] = {};
    const auto add = [&](int i, const auto& queries, int square) {
      const Square k = keys(0, i);
      mma<kType>(sums[i % 2], 0, queries, square, k.x[0], k.x[1]);
      mma<kType>(sums[i % 2], 1, queries, square, k.x[2], k.x[3]);
    };
#pragma unroll
    for (int i = 0; i < kHeld / 16; ++i) add(i, held, i);
#pragma unroll
    for (int i = 0; i < kWideSpareChannels / 16; ++i)
      add(kHeld / 16 + i, bit_cast<Square>(shared.queries[slab][i][lane]), 0);
    sync_roles<Config>();
    Fragment<kWideStepKeys>& scores = sums[0];
#pragma unroll
    for (int i = 0; i < 2 * scores.kPerRow; ++i) scores.x[i] += sums[1].x[i];
    const uint32_t hidden =
        hidden_by_band<kWideStepKeys>(job, slab * kWarpRows, job.keys.begin + step * kWideStepKeys);
    shared.factors[step % 2][slab][lane / 4] = softmax.weigh(a, hidden, a.scale, scores);
    shared.weights[step % 2][slab][lane] = bit_cast<uint4>(round_square<kType>(scores, 0));
  }
  sync_roles<Config>();
  shared.factors[steps % 2][slab][lane_index() / 4] =
      softmax.finish<false>(params, job, slab * kWarpRows, true);
  sync_roles<Config>();
}

template <class Config>
FA_DEVICE void sum_channels(const WideParams& params, WideShared<Config>& shared, int summer) {
  constexpr Type kType = Config::kOperand;
  constexpr int kChannels = Config::kHeadSize / Config::kLoadingWarps;
  const LatentJob& job = shared.job;
  WideLoader<Config> loader(params, shared);
  Fragment<kChannels> out[Config::kSlabs] = {};
  const int steps = steps_of(job);
  const int ahead = params.loads_early ? 4 : 3;  // of the keys that are loaded
  uint32_t values = kNoRow;
#pragma unroll 1
  for (int step = -ahead; step < steps; ++step) {
    if (step > -3) {
      params.loads_early ? await_copies<3>() : await_copies<1>();
      sync_roles<Config>();
    }
    const uint32_t later_values = loader.load_keys(key_buffer(params, step + ahead));
    loader.load_values(value_buffer(params, step + ahead - 1), values);
    values = later_values;
    if (step < 0) continue;
    const int lane = lane_index();
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab)
      rescale_if_needed(shared.factors[step % 2][slab][lane / 4], out[slab]);
    const auto weights = [&](int slab, int /*step*/) {
      return bit_cast<Square>(shared.weights[step % 2][slab][lane]);
    };
    multiply<kType, kWideStepKeys>(
        out, weights,
        right<Over::kRows>(shared.buffer(value_buffer(params, step)), lane, summer * kChannels));
  }
  await_copies<0>();
  sync_roles<Config>();
#pragma unroll
  for (int slab = 0; slab < Config::kSlabs; ++slab) {
    store_output<1>(params, job, slab * kWarpRows, summer * kChannels, 16, out[slab],
                    shared.factors[steps % 2][slab][lane_index() / 4], kType);
  }
}

}  // namespace flashattn::gpu::nvidia
