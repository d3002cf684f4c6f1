// The producers for chunks. One thread claims jobs, and a warp each loads Q, K and V.
#pragma once

#include "gpu/nvidia/sm90/chunk/prefetch.cuh"
#include "gpu/nvidia/sm90/forward/producer.cuh"

namespace flashattn::gpu::nvidia::sm90 {

struct ChunkJob : Message, ChunkTile {
  // Such keys should not push the plan, the partial results and the code out of L2.
  FA_DEVICE CacheHint cache_hint() const {
    return is_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  }
};

template <class Config>
struct ChunkShared : ForwardShared<Config, ChunkJob> {
  Barrier nearly_loaded;  // a phase for each tile, which ends shortly before its last keys load
};

// A job is claimed only when the one before nearly ends, in case another worker is free sooner.
template <class Config>
FA_DEVICE void schedule_chunks(const ChunkParams& params, ChunkShared<Config>& shared) {
  const Attention& a = params.a;
  bool has_more = true;
  publish_jobs(
      shared,
      [&](ChunkJob& job, uint32_t tiles) {
        job.careful = Config::kFeatured && (a.alibi || a.row_max.data != nullptr || !(a.scale > 0));
        has_more = has_more && claim_tile(params, tiles == 0, job);
        if (!has_more && tiles > 0) prefetch_plan(params.plan);
        return has_more;
      },
      [&](const ChunkJob& /*job*/, uint32_t tile) { await_phase(shared.nearly_loaded, tile % 2); });
}

// A warp starts to fill the n-th stage of a ring, as one group of cp.async. address(row) is null
// where it wants zeros.
template <int kRows, int kColumns, int kStages, class Address>
FA_DEVICE void gather_tile(SharedTile<kRows, kColumns>& tile, Ring<kStages>& ring, uint32_t n,
                           int columns, const Address& address) {
  const int lane = lane_index();
  const uint16_t* own[kRows / kLanes];
#pragma unroll
  for (int i = 0; i < kRows / kLanes; ++i) own[i] = address(i * kLanes + lane);
  __syncwarp();
  ring.acquire(n);
#pragma unroll
  for (int i = 0; i < kRows / kLanes; ++i) {
#pragma unroll(kRows == kWarpgroupRows && kColumns == 128 ? 4 : 2)
    for (int first = 0; first < kLanes; first += kLanes / 8) {
      const int row = first + lane / 8;
      const auto* from =
          reinterpret_cast<const uint4*>(shuffle(reinterpret_cast<uintptr_t>(own[i]), row));
#pragma unroll
      for (int panel = 0; panel < kColumns / 8; panel += 8) {
        const int group = panel + lane % 8;
        copy_async<16>(&tile.at(i * kLanes + row, group), from + group,
                       from != nullptr && 8 * group < columns);
      }
    }
  }
  commit_copies();
}

// Completes `full` once all but the kLater newest groups have arrived.
template <int kLater>
FA_DEVICE void publish_gathered(Barrier& full) {
  await_copies<kLater>();
  fence_async_proxy();
  arrive_once(full);
}

// Each warpgroup's rows are on their way while those of the next are requested.
template <class Config>
FA_DEVICE void load_packed_queries(const ChunkParams& params, ChunkShared<Config>& shared) {
  uint32_t tiles = 0;
  for_each_tile(shared, [&](const ChunkJob& job) {
#pragma unroll 1
    for (int w = 0; w < Config::kWarpgroups; ++w) {
      const int first = w * kWarpgroupRows;
      if (uniform(job.rows) > first) {
        gather_tile(shared.q[w], shared.q_ring[w], tiles, params.a.head_size, [&](int row) {
          return first + row < job.rows ? job.query_row(params, first + row) : nullptr;
        });
      } else {
        shared.q_ring[w].acquire(tiles);
        commit_copies();
      }
      if (w > 0) publish_gathered<1>(shared.q_ring[w - 1].barrier(tiles));
    }
    publish_gathered<0>(shared.q_ring[Config::kWarpgroups - 1].barrier(tiles));
    ++tiles;
  });
}

// Loads the n-th block of K or V row by row, where TMA's boxes would be too small.
template <class Tile, int kStages>
FA_DEVICE void gather_block(const Attention& a, const ChunkJob& job, int key, const Rows& rows,
                            int columns, Tile (&tiles)[kStages], Ring<kStages>& ring, uint32_t n,
                            SeenKeys seen = {}) {
  const Range band = job.sequence.keys_of_any({0, job.sequence.q_len});
  gather_tile(tiles[ring.stage(n)], ring, n, columns, [&](int row) -> const uint16_t* {
    if (!band.contains(key + row) || !seen.has(row)) return nullptr;
    const Slot slot = a.pages.slot(job.batch, job.sequence.k_start + key + row);
    return rows.row<const uint16_t>(slot.page, slot.token, job.key_head);
  });
  publish_gathered<0>(ring.barrier(n));
}

template <class Config>
FA_DEVICE void load_chunk_keys(const ChunkParamsWithMaps& params, ChunkShared<Config>& shared) {
  const Attention& a = params.a;
  auto& ring = shared.k_ring;
  uint32_t n = 0;
  for_each_tile(shared, [&](const ChunkJob& job) {
    BlockSource source(params, job, a.k, params.k);
    const int nearly_last = uniform(greater(job.blocks.begin, job.blocks.end - Config::kStages));
    for_each_block<Config>(job, n, [&](int key, BlockNote /*note*/) {
      if (key == nearly_last * Config::kBlockKeys) arrive_once(shared.nearly_loaded);
      if (params.box_rows == 0)
        return gather_block(a, job, key, a.k, a.head_size, shared.k, ring, n);
      source.load(shared.k[ring.stage(n)], key, ring, n, ring.barrier(n));
    });
  });
}

template <class Config>
FA_DEVICE void load_chunk_values(const ChunkParamsWithMaps& params, ChunkShared<Config>& shared) {
  const Attention& a = params.a;
  if (params.box_rows > 0) return load_values(params, shared);
  uint32_t n = 0;
  for_each_tile(shared, [&](const ChunkJob& job) {
    for_each_block<Config>(job, n, [&](int key, BlockNote /*note*/) {
      gather_block(a, job, key, a.v, a.value_size, shared.v, shared.v_ring, n,
                   SeenKeys::of<Config::kFeatured>(a, job.batch, job.key_head, key));
    });
  });
}

}  // namespace flashattn::gpu::nvidia::sm90
