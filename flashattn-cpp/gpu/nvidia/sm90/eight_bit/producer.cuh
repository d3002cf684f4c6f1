// The 8-bit kernel's loaders: a warp each for Q, K and V. The first two also bring the scales, so
// that consumers never wait for global memory in their loop.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/precision.h"
#include "gpu/nvidia/sm90/eight_bit/shared.cuh"
#include "gpu/nvidia/sm90/forward/producer.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Like load_tile, but the whole warp calls it, and the barrier also hands over what its lanes
// wrote.
template <class Tile>
FA_DEVICE void load_with_scales(Tile& tile, const CUtensorMap& map, Corner at, Barrier& barrier,
                                CacheHint hint) {
  if (cute::elect_one_sync()) {
    barrier.expect_tx(sizeof tile);
    load_rows(tile, 0, map, at, barrier, hint);
  }
  arrive_once(barrier);
}

template <class Config>
FA_DEVICE void load_scaled_queries(const EightBitParams& params, EightBitShared<Config>& shared) {
  const Attention& a = params.a;
  uint32_t n = 0;
  for_each_tile(shared, [&](const Job& job) {
    const Range queries = queries_of(params, job);
#pragma unroll 1
    for (int w = 0; w < Config::kWarpgroups; ++w) {
      auto& ring = shared.q_ring[w];
      const int first = w * kWarpgroupRows;
      const Corner corner(a.q, job.batch, job.sequence.q_start + queries.begin + first, job.head);
      ring.acquire(n);
      if (is_from_precision(a)) {  // the consumers read it themselves
        if (cute::elect_one_sync()) {
          prefetch_tile<SharedTile<kWarpgroupRows, Config::kHeadSize>>(params.q, corner);
          ring.barrier(n).arrive();
        }
      } else {
#pragma unroll
        for (int i = 0; i < kWarpgroupRows; i += kLanes) {
          const int row = first + i + lane_index();
          // A row past the end holds garbage, which must not affect its warp's votes. A sequence
          // that is too long for its scales has no keys.
          const bool counts = row < queries.size() && job.sequence.k_len > 0;
          shared.query_terms[row] =
              counts ? a.q_scales.at(job.batch, queries.begin + row, job.head) : 0;
        }
        load_with_scales(shared.q[w], params.q, corner, ring.barrier(n), CacheHint::EVICT_FIRST);
      }
      __syncwarp();
    }
    ++n;
  });
}

template <class Config>
FA_DEVICE void load_scaled_keys(const EightBitParams& params, EightBitShared<Config>& shared) {
  const Attention& a = params.a;
  auto& ring = shared.k_ring;
  uint32_t n = 0;
  for_each_tile(shared, [&](const Job& job) {
    const Notice notice(job);
    for_each_block<Config>(job, n, [&](int key, BlockNote note) {
      const int part = lane_index() % Config::kBlockSteps;
      const int own = key + part * kStepKeys;
      const int origin = key_scale_origin(a, job.sequence.k_start);
      const float scale =
          own < job.sequence.k_len ? a.k_scales.at(job.batch, origin + own, job.key_head) : 1;
      const int next = part + 1 < Config::kBlockSteps ? own / kStepKeys + 1
                                                      : note.next_block() * Config::kBlockSteps;
      const Corner corner(a.k, job.batch, job.sequence.k_start + key, job.key_head);
      notice.give_if_due<Config>(shared, key, note);
      ring.acquire(n);
      if (lane_index() == part) shared.steps[ring.stage(n)][part] = {scale, next};
      load_with_scales(shared.k[ring.stage(n)], params.k, corner, ring.barrier(n),
                       CacheHint::EVICT_NORMAL);
    });
  });
}

template <class Config>
FA_DEVICE void load_transposed_values(const EightBitParams& params,
                                      EightBitShared<Config>& shared) {
  uint32_t n = 0;
  for_each_tile(shared, [&](const Job& job) {
    for_each_block<Config>(job, n, [&](int key, BlockNote /*note*/) {
      auto& tiles = shared.v[shared.v_ring.stage(n)];
      Barrier& barrier = shared.v_ring.barrier(n);
      const uint8_t* source =
          params.values.tile(job.batch, job.sequence.k_start, job.key_head, key);
      shared.v_ring.acquire(n);
      if (!cute::elect_one_sync()) return;
      barrier.arrive_and_expect_tx(sizeof tiles);
      cute::SM90_BULK_COPY_G2S::copy(source, reinterpret_cast<uint64_t*>(&barrier), &tiles,
                                     sizeof tiles);
    });
  });
}

}  // namespace flashattn::gpu::nvidia::sm90
