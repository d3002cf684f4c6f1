// The forward kernel: a block takes a tile of queries of one head through its keys.
// docs/kernels/rocm.md explains the schedule.
#pragma once

#include "gpu/amd/mfma/results.cuh"
#include "gpu/amd/mfma/slab.cuh"
#include "gpu/amd/runtime.h"
#include "gpu/kernels/schedule.h"
#include "gpu/math/visibility.cuh"

namespace flashattn::gpu::amd {

inline constexpr int kForwardSlabs = 2;  // of a wave
inline constexpr int kForwardRows = kWaves * kForwardSlabs * kSide;
inline constexpr int kForwardKeys = kWaves * kSide;  // of a step: a KeyFragment per wave

struct ForwardParams {
  Attention a;
  Schedule schedule;
  int first_position;  // that of this launch's first block
};

template <class Config>
struct ForwardShared {
  WaveTile<Config::kHeadSize> tiles[kWaves];
  Words<4> values[kWaves][Config::kValueSize / 32][kLanes];  // transposed, as lanes will take them
};

template <class Config>
class ForwardWorker {
 public:
  FA_DEVICE ForwardWorker(const ForwardParams& params, ForwardShared<Config>& shared, TileId id)
      : params_(params),
        shared_(shared),
        batch_(id.batch),
        head_(id.head),
        wave_(warp_index()),
        featured_(params.a.is_featured()),
        sequence_(params.schedule.tiling.sequence(params.a, id.batch)),
        map_(params.schedule.row_of(params.a, id)),
        keys_(sequence_.keys_of_any(queries(id.index * kForwardRows, kForwardRows))),
        first_query_(id.index * kForwardRows + wave_ * kSlabs * kSide),
        cache_(params.a, batch_, head_) {
    const Range own = queries(first_query_, kSlabs * kSide);
    seen_ = first_query_ < sequence_.q_len ? sequence_.keys_of_any(own) : Range{0, 0};
    unmasked_ = sequence_.keys_of_all(own);
    cache_.stage_key_scales(params.a, shared.tiles[wave_]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      slabs_[slab].start(params.a, sequence_, batch_, head_, queries(query(slab), 1).begin,
                         shared.tiles[wave_].channels);
    }
  }

  // While one step is computed, the next is on its way into registers, and the pages of the one
  // after that are looked up.
  FA_DEVICE void attend() {
    if (keys_.size() == 0) return;
    int key = step_from(keys_.begin / kForwardKeys * kForwardKeys);
    look_up(key);
    int next = prefetch(key);
    while (key < keys_.end) {
      cache_.take_step(reread(params_).a, shared_.tiles[wave_], [&](int pair, Words<4> values) {
        shared_.values[wave_][pair][lane_index()] = values;
      });
      __syncthreads();
      const int after_next = prefetch(next);
      if (key < seen_.end && seen_.begin < key + kForwardKeys) step(key);
      __syncthreads();
      key = next;
      next = after_next;
    }
  }

  FA_DEVICE void store() const {
    const Attention& a = reread(params_).a;
    const Type type = Config::kQuantised ? a.out.type : Config::kOperand;
    cache_.stage_value_scales(a, shared_.tiles[wave_]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const SoftmaxState state = slabs_[slab].state();
      if (query(slab) >= sequence_.q_len) continue;
      const WholeRow row(a, batch_, sequence_.q_start + query(slab), head_, state,
                         lane_group() == 0);
      slabs_[slab].for_each_quad(a.value_size, shared_.tiles[wave_].channels,
                                 cache_.unit() * a.dropout.gain,
                                 [&](int channel, Quad sums) { row.store(type, channel, sums); });
    }
  }

 private:
  static constexpr int kSlabs = kForwardSlabs;
  using Scores = Quad[kWaves];

  FA_DEVICE int query(int slab) const { return first_query_ + slab * kSide + lane_column(); }

  // Rows past the last query repeat it, and are not stored.
  FA_DEVICE Range queries(int first, int count) const {
    return {lesser(first, sequence_.q_len - 1), lesser(first + count, sequence_.q_len)};
  }

  // The first step from `key` on that the tile map keeps, or one past the keys.
  FA_DEVICE int step_from(int key) const {
    while (map_ && key < keys_.end) {
      const unsigned step = key / kForwardKeys;
      const uint32_t bits = uniform(map_.bits()[step / 32]) & ~0U << step % 32;
      key = (step / 32 * 32 + (bits != 0 ? lowest_one(bits) : 32)) * kForwardKeys;
      if (bits != 0) break;
    }
    return lesser(key, round_up(keys_.end, kForwardKeys));
  }

  FA_DEVICE void look_up(int key) {
    const Attention& a = reread(params_).a;
    const int own = key + lane_index();
    place_ = KeyPlace::of(a, batch_, sequence_.k_start, own, keys_);
    if (!featured_ || !a.has_tables() || !place_.wanted) return;
    const Range tile = queries(first_query_ / kForwardRows * kForwardRows, kForwardRows);
    place_.wanted = tables_show_any(a, batch_, head_, tile, own);
  }

  // Starts to load a step that has been looked up. Looks up the one after it, and gives that.
  FA_DEVICE int prefetch(int key) {
    const int next = step_from(key + kForwardKeys);
    cache_.prefetch(reread(params_).a, place_, wave_);
    look_up(next);
    return next;
  }

  FA_DEVICE void step(int key) {
    const unsigned lane = lane_index();
    Scores scores[kSlabs];
#pragma unroll
    for (int pair = 0; pair < Config::kHeadSize / 32; ++pair) {
#pragma unroll
      for (int fragment = 0; fragment < kWaves; ++fragment) {
        const Words<4> keys = shared_.tiles[fragment].keys.operands(pair, lane);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          slabs_[slab].multiply_keys(pair, keys, scores[slab][fragment]);
        }
      }
    }
    cache_.scale_products(scores);
    const float factor = cache_.raise_unit();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) weigh(slabs_[slab], scores[slab], key, factor);
    cache_.scale_weights(scores);
#pragma unroll
    for (int fragment = 0; fragment < kWaves; ++fragment) {
#pragma unroll
      for (int pair = 0; pair < Config::kValueSize / 32; ++pair) {
        const Words<4> values = shared_.values[fragment][pair][lane];
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          slabs_[slab].add_values(pair, values, scores[slab][fragment]);
        }
      }
    }
  }

  // Turns a slab's products into weights.
  FA_DEVICE void weigh(Slab<Config>& slab, Scores& scores, int key, float factor) const {
    const QueryRow& row = slab.row();
    Range visible = row.visible;
    bool masked = key < unmasked_.begin || unmasked_.end < key + kForwardKeys;
    if (featured_) {
      const Attention& a = reread(params_).a;
      slab.apply_options(scores, a, sequence_, key);
      // A step lies within one block of keys, which only some of the tile's queries may keep.
      if (a.kept && splits_tiles(a.kept, kForwardRows, kForwardKeys)) {
        masked = true;
        if (!a.kept.row(batch_, head_, afresh(row.query)).keeps(key / a.kept.keys))
          visible = {0, 0};
      }
    } else {
      slab.scale(scores);
    }
    if (masked) keep_keys(scores, visible, key);
    slab.absorb(scores, factor);
    if (featured_) {
      const Dropout& dropout = reread(params_).a.dropout;
      if (dropout) drop_weights(scores, dropout, row, key);
    }
  }

  const ForwardParams& params_;
  ForwardShared<Config>& shared_;
  const int batch_;
  const int head_;
  const int wave_;
  const bool featured_;
  const Sequence sequence_;
  const MapRow map_;
  const Range keys_;       // that any query of the tile sees
  const int first_query_;  // of the wave
  Range seen_;             // the keys that any of the wave's queries sees
  Range unmasked_;         // those that all of them see
  KeyPlace place_;
  CacheReader<Config> cache_;
  Slab<Config> slabs_[kSlabs];
};

// Blocks per compute unit: as LDS allows, and at most the two that registers do.
template <class Config>
inline constexpr int kForwardBlocks = lesser<int>(kLdsBytes / sizeof(ForwardShared<Config>), 2);

template <class Config>
__global__ void __launch_bounds__(kThreads, kForwardBlocks<Config>)
    forward_kernel(const ForwardParams params) {
  __shared__ ForwardShared<Config> shared;
  const Tiling& tiling = params.schedule.tiling;
  const int position = params.first_position + static_cast<int>(blockIdx.x);
  if (position >= tiling.count(params.a)) return;
  ForwardWorker<Config> worker(params, shared, tiling.locate(params.a, position));
  worker.attend();
  worker.store();
}

}  // namespace flashattn::gpu::amd
