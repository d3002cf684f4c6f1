// The decoding kernel: each wave is a split-KV worker with one slab, and no barrier joins the
// waves. docs/kernels/rocm.md explains the schedule.
#pragma once

#include "gpu/amd/mfma/results.cuh"
#include "gpu/amd/mfma/slab.cuh"
#include "gpu/kernels/decode/segments.cuh"
#include "gpu/kernels/decode/steps.cuh"
#include "gpu/math/visibility.cuh"

namespace flashattn::gpu::amd {

// A wave's current segment. It lives in LDS, to leave the registers to the main loop.
struct DecodeJob {
  Progress progress;  // where the search for the next one goes on
  Segment segment;
  TileRows rows;
  int tile_steps;
  int partial;  // the first row of the tile's partial result, or -1 if the wave has all of it
  bool good;    // false if a key that only other tiles see is on a bad page
};

// A wave's LDS.
template <int kHeadSize>
struct DecodeShared {
  WaveTile<kHeadSize> tile;
  DecodeJob job;
};

template <class Config>
class DecodeWorker {
 public:
  FA_DEVICE DecodeWorker(const DecodeParams& params, DecodeShared<Config::kHeadSize>& shared)
      : params_(params),
        tile_(shared.tile),
        job_(shared.job),
        sequence_(job_.segment.sequence),
        cache_(reread(params).a, job_.rows.batch, job_.rows.first_head) {
    const Attention& a = reread(params).a;
    const TileRows& rows = job_.rows;
    featured_ = a.is_featured();
    cache_.stage_key_scales(a, tile_);
    // Columns past the last row repeat it, and are not stored.
    const int row = lesser(lane_column(), rows.count - 1);
    slab_.start(a, sequence_, rows.batch, rows.head(row), rows.token(row) - sequence_.q_start,
                tile_.channels);
  }

  // While one step is computed, the next is on its way into registers, and the pages of the one
  // after that are looked up.
  FA_DEVICE void attend() {
    const DecodeParams& params = reread(params_);
    KeptSteps<kSide> steps(params.a, params.split, job_.segment, job_.rows, job_.tile_steps);
    const int end = uniform(steps.keys().end);
    int key = uniform(steps.key());
    look_up(steps);
    await_loads();
    prefetch(steps);
    while (key < end) {
      const int next = uniform(steps.key());
      Words<4> values[kPairs];
      cache_.take_step(reread(params_).a, tile_, [&](int pair, Words<4> x) { values[pair] = x; });
      prefetch(steps);
      step(key, values);
      key = next;
    }
  }

  FA_DEVICE void store() const {
    const DecodeParams& params = reread(params_);
    const Attention& a = params.a;
    if (met_bad_page_) a.faults->raise(Fault::kPageTable, job_.rows.batch);
    const bool good = !any_lane(met_bad_page_) && job_.good;
    cache_.stage_value_scales(a, tile_);
    const SoftmaxState state = slab_.state();
    if (lane_column() >= job_.rows.count) return;
    store_split_row(params, Config::kQuantised ? a.out.type : Config::kOperand, job_.rows,
                    lane_column(), job_.partial, state, good, lane_group() == 0,
                    [&](const auto& use) {
                      slab_.for_each_quad(a.value_size, tile_.channels, cache_.unit(), use);
                    });
  }

 private:
  static constexpr int kPairs = Config::kHeadSize / 32;

  FA_DEVICE void look_up(const KeptSteps<kSide>& steps) {
    place_ = KeyPlace::of(reread(params_).a, job_.rows.batch, sequence_.k_start,
                          steps.key() + lane_column(), steps.keys());
  }

  // Starts to load the step that has been looked up, and looks up the one after it. That comes
  // first, since finding a block waits for all earlier loads.
  FA_DEVICE void prefetch(KeptSteps<kSide>& steps) {
    KeyPlace place = place_;
    const int key = steps.key() + lane_column();
    steps.advance();
    look_up(steps);
    const Attention& a = reread(params_).a;
    met_bad_page_ |= place.wanted && !place.exists(a);
    if (featured_ && a.has_tables() && place.wanted) place.wanted = is_shown(a, key);
    cache_.prefetch(a, place, 0);
  }

  FA_DEVICE bool is_shown(const Attention& a, int key) const {
    const TileRows& rows = job_.rows;
#pragma unroll 1
    for (int row = 0; row < rows.count; ++row) {
      const int query = rows.token(row) - sequence_.q_start;
      if (tables_show(a, rows.batch, rows.head(row), query, key)) return true;
    }
    return false;
  }

  FA_DEVICE void step(int key, const Words<4> (&values)[kPairs]) {
    const unsigned lane = lane_index();
    Quad scores[1][1];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      slab_.multiply_keys(pair, tile_.keys.operands(pair, lane), scores[0][0]);
    }
    cache_.scale_products(scores);
    if (featured_) {
      slab_.apply_options(scores[0], reread(params_).a, sequence_, key);
    } else {
      slab_.scale(scores[0]);
    }
    const Range visible = slab_.row().visible;
    if (any_lane(key < visible.begin || visible.end < key + kSide)) {
      keep_keys(scores[0], visible, key);
    }
    slab_.absorb(scores[0], cache_.raise_unit());
    cache_.scale_weights(scores);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) slab_.add_values(pair, values[pair], scores[0][0]);
  }

  const DecodeParams& params_;
  WaveTile<Config::kHeadSize>& tile_;
  const DecodeJob& job_;
  const Sequence& sequence_;
  bool featured_;
  KeyPlace place_;
  bool met_bad_page_ = false;
  CacheReader<Config> cache_;
  Slab<Config> slab_;
};

using DecodeSearch = Segments<Keys::kChunksAndBlocks>;

// Describes the next job of the wave with this index, if it has one.
FA_DEVICE bool find_job(const DecodeParams& params, int index, DecodeJob& job) {
  const Attention& a = params.a;
  const Split& split = params.split;
  const int slot = index / split.columns;
  const int column = index % split.columns;
  DecodeSearch search(a, split, slot, column, job.progress);
  Segment s;
  if (!all_lanes(search.next(s))) return false;
  // A bad page that only another tile of the sequence reads empties this one too.
  const bool good = s.sequence.q_len <= split.tile_tokens || a.kept ||
                    all_lanes(check_pages(a, s.batch, s.sequence, lane_index(), kLanes));
  sync_warp();
  if (lane_index() == 0) {
    const int part = slot - s.parts.first_slot;
    job.progress = search.progress();
    job.segment = s;
    job.rows = split.rows(s.batch, s.sequence, s.tile, column);
    job.tile_steps = search.tile_steps();
    job.partial = s.parts.count > 1 ? partial_row(params, s.parts, part, column) : -1;
    job.good = good;
    if (part > 0) params.partials.notes[index] = {job.rows, s.parts};
  }
  sync_warp();
  return true;
}

// Blocks per compute unit.
template <int kHeadSize>
inline constexpr int kDecodeBlocks = 3 - kHeadSize / 128;

template <class Config>
__global__ void __launch_bounds__(kThreads, kDecodeBlocks<Config::kHeadSize>)
    decode_kernel(const DecodeParams params) {
  __shared__ Unconstructed<DecodeShared<Config::kHeadSize>> memory[kWaves];
  auto& shared = memory[warp_index()].get();
  // Neighbouring waves take the heads of the same tokens, which lie side by side in most caches.
  const int index = static_cast<int>(blockIdx.x) * kWaves + warp_index();
  const Split& split = params.split;
  if (index >= split.slots * split.columns) return;
  const DecodeSearch search(params.a, split, index / split.columns, index % split.columns);
  if (lane_index() == 0) {
    shared.job.progress = search.progress();
    if (params.partials.notes != nullptr) params.partials.notes[index].parts.count = 0;
  }
  sync_warp();
  while (find_job(reread(params), index, shared.job)) {
    DecodeWorker<Config> worker(params, shared);
    worker.attend();
    worker.store();
  }
}

}  // namespace flashattn::gpu::amd
