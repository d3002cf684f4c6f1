// The forward kernel: a block takes a tile of queries of one head through its keys.
// docs/rocm-kernels.md explains the schedule.
#pragma once

#include "gpu/schedule.h"
#include "rocm/mfma/results.cuh"
#include "rocm/mfma/scores.cuh"
#include "rocm/mfma/slab.cuh"
#include "rocm/mfma/softmax.cuh"
#include "rocm/runtime.h"

namespace flashattn::rocm {

inline constexpr int kForwardSlabs = 2;  // of a wave
inline constexpr int kForwardRows = kWaves * kForwardSlabs * kSide;
inline constexpr int kForwardKeys = kWaves * kSide;  // of a step: each wave brings a strip

struct ForwardParams {
  Attention a;
  Schedule schedule;
  int first_position;  // that of this launch's first block
};

template <int kHeadSize, int kValueSize>
struct ForwardShared {
  KeyTile<kHeadSize> keys[kWaves];
  Words<4> values[kWaves][kValueSize / 32][kLanes];  // transposed, as each lane will take them
};

template <Type kType, int kHeadSize, int kValueSize>
class ForwardWorker {
 public:
  using Shared = ForwardShared<kHeadSize, kValueSize>;

  FA_DEVICE ForwardWorker(const ForwardParams& params, Shared& shared, TileId id)
      : params_(params), shared_(shared), batch_(id.batch), head_(id.head) {
    const Attention& a = params.a;
    sequence_ = params.schedule.tiling.sequence(a, batch_);
    key_head_ = uniform(head_ / a.group());
    featured_ = a.is_featured();
    scale_ = a.scale * kLog2E;
    map_ = params.schedule.row_of(a, id);
    keys_ = sequence_.keys_of_any(queries(id.index * kForwardRows, kForwardRows));
    first_query_ = id.index * kForwardRows + warp_index() * kSlabs * kSide;
    const Range own = queries(first_query_, kSlabs * kSide);
    seen_ = first_query_ < sequence_.q_len ? sequence_.keys_of_any(own) : Range{0, 0};
    unmasked_ = sequence_.keys_of_all(own);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      rows_[slab] = QueryRow::of(sequence_, batch_, head_, queries(query(slab), 1).begin);
      queries_[slab].load(
          a.q.row<const uint16_t>(batch_, sequence_.q_start + rows_[slab].query, head_),
          a.head_size);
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
      shared_.keys[warp_index()].store(next_keys_);
#pragma unroll
      for (int pair = 0; pair < kValuePairs; ++pair) {
        shared_.values[warp_index()][pair][lane_index()] = next_values_.transposed(pair);
      }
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
    const float gain = a.dropout.gain / kWeightGain<kType>;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const RowTotal total{softmax_[slab].largest, column_sum(softmax_[slab].sum)};
      if (query(slab) >= sequence_.q_len) continue;
      const WholeRow row(a, batch_, sequence_.q_start + query(slab), head_, total,
                         lane_group() == 0);
      out_[slab].for_each_quad(
          a.value_size, [&](int channel, Quad sums) { row.store<kType>(channel, sums * gain); });
    }
  }

 private:
  static constexpr int kSlabs = kForwardSlabs;
  static constexpr int kValuePairs = kValueSize / 32;
  using Scores = Quad[kWaves];

  FA_DEVICE int query(int slab) const { return first_query_ + slab * kSide + lane_column(); }

  // Rows past the last query behave as it does, and are not stored.
  FA_DEVICE Range queries(int first, int count) const {
    return {lesser(first, sequence_.q_len - 1), lesser(first + count, sequence_.q_len)};
  }

  // The first step from `key` on that has a block which the tile keeps, or one past the keys.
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
    place_ = KeyPlace::of(reread(params_).a, batch_, sequence_.k_start, key + warp_index() * kSide,
                          keys_);
  }

  // Starts to load a step that has been looked up. Looks up the one after it, and gives that.
  FA_DEVICE int prefetch(int key) {
    const Attention& a = reread(params_).a;
    const int next = step_from(key + kForwardKeys);
    next_keys_.load(a, a.k, key_head_, a.head_size, place_);
    next_values_.load(a, a.v, key_head_, a.value_size, place_);
    look_up(next);
    return next;
  }

  FA_DEVICE void step(int key) {
    Scores scores[kSlabs] = {};
#pragma unroll
    for (int pair = 0; pair < kHeadSize / 32; ++pair) {
#pragma unroll
      for (int strip = 0; strip < kWaves; ++strip) {
        const Words<4> keys = shared_.keys[strip].operands(pair);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          queries_[slab].template multiply_keys<kType>(pair, keys, scores[slab][strip]);
        }
      }
    }
    Operand weights[kSlabs][kWaves];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weigh(slab, scores[slab], key);
#pragma unroll
      for (int strip = 0; strip < kWaves; ++strip) {
        weights[slab][strip] = round_weights<kType>(scores[slab][strip]);
      }
    }
#pragma unroll
    for (int strip = 0; strip < kWaves; ++strip) {
#pragma unroll
      for (int pair = 0; pair < kValuePairs; ++pair) {
        const Words<4> values = shared_.values[strip][pair][lane_index()];
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          out_[slab].template add<kType>(pair, values, weights[slab][strip]);
        }
      }
    }
  }

  // Turns a slab's products into weights.
  FA_DEVICE void weigh(int slab, Scores& scores, int key) {
    const QueryRow& row = rows_[slab];
    Range visible = row.visible;
    bool masked = key < unmasked_.begin || unmasked_.end < key + kForwardKeys;
    if (featured_) {
      const Attention& a = reread(params_).a;
      scale_and_cap(scores, a.scale, a.softcap);
      apply_tables(scores, a, sequence_, row, key);
      // A step lies within one block of keys, which only some of the tile's queries may keep.
      if (a.kept && splits_tiles(a.kept, kForwardRows, kForwardKeys)) {
        masked = true;
        if (!a.kept.row(batch_, head_, afresh(row.query)).keeps(key / a.kept.keys))
          visible = {0, 0};
      }
    } else {
#pragma unroll
      for (Quad& x : scores) x *= scale_;
    }
    if (masked) keep_keys(scores, visible, key);
    out_[slab].rescale(softmax_[slab].absorb(scores));
    if (featured_) {
      const Dropout& dropout = reread(params_).a.dropout;
      if (dropout) drop_weights(scores, dropout, row, key);
    }
  }

  const ForwardParams& params_;
  Shared& shared_;
  const int batch_;
  const int head_;
  int key_head_;
  bool featured_;
  float scale_;
  Sequence sequence_;
  MapRow map_;
  Range keys_;       // that any query of the tile sees
  int first_query_;  // of the wave
  Range seen_;       // the keys that any of the wave's queries sees
  Range unmasked_;   // those that all of them see

  KeyPlace place_;
  Strip<kHeadSize> next_keys_;
  Strip<kValueSize> next_values_;
  QueryRow rows_[kSlabs];
  Queries<kHeadSize> queries_[kSlabs];
  Softmax softmax_[kSlabs];
  Output<kValueSize> out_[kSlabs];
};

// The blocks that LDS lets a compute unit hold, as far as registers allow.
template <int kHeadSize, int kValueSize>
inline constexpr int kForwardBlocks =
    lesser<int>(kLdsBytes / sizeof(ForwardShared<kHeadSize, kValueSize>), 2);

template <Type kType, int kHeadSize, int kValueSize>
__global__ void __launch_bounds__(kThreads, (kForwardBlocks<kHeadSize, kValueSize>))
    forward_kernel(const ForwardParams params) {
  __shared__ ForwardShared<kHeadSize, kValueSize> shared;
  const Tiling& tiling = params.schedule.tiling;
  const int position = params.first_position + static_cast<int>(blockIdx.x);
  if (position >= tiling.count(params.a)) return;
  ForwardWorker<kType, kHeadSize, kValueSize> worker(params, shared,
                                                     tiling.locate(params.a, position));
  worker.attend();
  worker.store();
}

}  // namespace flashattn::rocm
