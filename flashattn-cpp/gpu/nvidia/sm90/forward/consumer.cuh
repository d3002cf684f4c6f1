// The forward main loop of one consumer warpgroup. "Weights" are the unnormalised P. See
// docs/kernels/sm90.md for the schedule.
#pragma once

#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/sm90/forward/shared.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// TileRows says which queries and heads the rows of a tile are, modifies their scores and stores
// them.
template <class Config, class TileRows>
class Consumer {
 public:
  using Params = typename TileRows::Params;
  using Shared = typename TileRows::Shared;

  FA_DEVICE Consumer(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ping_pong_(warp / 4),
        rows_(params, shared, warp) {}

  FA_DEVICE void run() {
    for (;;) {
      if (shared_.await_job(jobs_) == Message::kTile) {
        run_tiles();
      } else if (uniform(shared_.job(jobs_).kind) == Message::kPause) {
        shared_.release_job(jobs_++);
      } else {
        break;
      }
    }
    ping_pong_.finish();
    if constexpr (Config::kStagedOutput) await_stores();
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr float kLargestWeight =
      kType == Type::kFp16 ? kLargestFp16Weight : kLargestBf16Weight;

  // A tile's blocks of keys: careful steps, then quick ones, of which the band masks some.
  struct Walk {
    int block;
    int next;  // block + 1, unless the tile map skips some
    int careful_end;
    int unmasked_begin;  // of the blocks whose keys all of its queries see
    int unmasked_end;
    int end;
    int skipped;    // further blocks, which only later warpgroups see
    Range keys[2];  // those that the lane's two queries see. Options need these registers
  };

  // Runs tiles back to back: a tile's first Q K^T overlaps the previous tile's last P V. That needs
  // Q in registers: in shared memory its buffer comes free too late to be refilled.
  FA_DEVICE void run_tiles() {
    begin_tile();
    ping_pong_.take();
    start_scores();
    ping_pong_.pass();
    first_softmax();
    for (;;) {
      take_steps();
      if (!Config::kQueriesInRegisters) break;
      if (walk_.skipped > 0 || shared_.await_job(jobs_ + 1) != Message::kTile) break;
      ++jobs_;
      begin_tile();
      ping_pong_.take();
      start_output();
      start_scores();
      ping_pong_.pass();
      finish_output<1>();
      end_tile(jobs_ - 1);
      first_softmax();
    }
    drain();
  }

  // All but the tile's first.
  FA_DEVICE void take_steps() {
    if constexpr (Config::kMixesSteps) {
      while (walk_.block < walk_.end) {
        if (walk_.careful_end > 0 || !rows_.may_be_quick(walk_.block)) {
          careful_step();
          continue;
        }
        has_blind_rows_ = softmax_.has_blind_rows();
        do {
          quick_step<true>();
        } while (walk_.block < walk_.end && rows_.may_be_quick(walk_.block));
      }
    } else {
      while (walk_.block < walk_.careful_end) careful_step();
    }
    if constexpr (!Config::kFeatured) {
      while (walk_.block < walk_.unmasked_end) quick_step<false>();
    }
    if constexpr (!Config::kTakesBias) {
      while (walk_.block < walk_.end) quick_step<true>();
    }
  }

  FA_DEVICE void first_softmax() {
    look_ahead();
    finish_scores<0>();
    softmax_ = {};
    careful_softmax();
    if constexpr (Config::kFeatured && !Config::kTakesBias)
      has_blind_rows_ = softmax_.has_blind_rows();
    await_next_keys();
    keep_weights();
  }

  // A careful step is the usual online softmax: it updates row_max and rescales the output.
  FA_DEVICE void careful_step() {
    start_both();
    const Rescale rescale = careful_softmax();
    await_next_keys();
    finish_output();
    rescale.apply(out_);
    keep_weights();
  }

  // A quick step does neither, and keeps the old row_max until the weights have climbed far. The
  // epilogue detects an overflow.
  template <bool kMasked>
  FA_DEVICE void quick_step() {
    start_both();
    if constexpr (Config::kFeatured) {
      shift_with_options();
    } else {
      softmax_.shift(scores_, params_.scale_log2);
      if constexpr (kMasked) mask();
    }
    float added[2];
    softmax_.exponentiate(scores_, added);
    softmax_.row_sum[0] += added[0];
    softmax_.row_sum[1] += added[1];
    const bool has_climbed = any_lane(fmaxf(added[0], added[1]) > kLargestWeight);
    if constexpr (Config::kFeatured) rows_.drop(scores_, walk_.block * kBlockKeys);
    await_next_keys();
    finish_output();
    if (has_climbed) softmax_.lower_weights(scores_, added, kLargestWeight).apply(out_);
    keep_weights();
  }

  // Under a mask, nobody knows beforehand when a query will see its first key. It gets its row_max
  // then, and has no output to rescale yet.
  FA_DEVICE void shift_with_options() {
    const float factor = apply_cap<Config::kUnits>(scores_, params_.a, params_.scale_log2);
    const bool straddles = straddles_band();
    bool hides_keys = false;
    if constexpr (Config::kMixesSteps) {
      rows_.note_quick_step();
    } else {
      hides_keys = rows_.hides_keys();
    }
    if (straddles || hides_keys || has_blind_rows_) {
      if constexpr (!Config::kMixesSteps) rows_.apply_masks(scores_);
      if (straddles) mask();
      if (has_blind_rows_) has_blind_rows_ = softmax_.adopt_first_max(scores_, factor);
    }
    softmax_.template shift</*kMayBeBlind=*/true>(scores_, factor);
  }

  // Finishes a tile without overlap, and releases the blocks that this warpgroup does not see.
  FA_DEVICE void drain() {
    const bool skips = walk_.skipped > 0;
    if (skips) ping_pong_.take();
    start_output();
    if (skips) ping_pong_.pass();
    finish_output();
    if (skips) shared_.skip_block(blocks_++);
    end_tile(jobs_++);
#pragma unroll 1
    for (int i = 1; i < walk_.skipped; ++i) {
      ping_pong_.take();
      ping_pong_.pass();
      shared_.skip_block(blocks_++);
    }
    __syncwarp();  // without it ptxas doubts convergence, and gives up uniform registers
  }

  FA_DEVICE void begin_tile() {
    const auto& job = shared_.job(jobs_);
    // Lanes 0-15 find the keys of the warp's rows, and the rest those of the warpgroup's first and
    // last.
    const int lane = lane_index();
    const int row =
        lane < kWarpRows ? warp_ % 4 * kWarpRows + lane : lane % 2 * (kWarpgroupRows - 1);
    const Range own = rows_.keys_of(job, row);
    const auto keys_in = [&](int source) {
      return Range{__shfl_sync(kAllLanes, own.begin, source),
                   __shfl_sync(kAllLanes, own.end, source)};
    };
    const Range of_first = keys_in(kWarpRows);
    const Range of_last = keys_in(kWarpRows + 1);
    const Range unmasked{of_last.begin, of_first.end};
    const int end = rows_.end_block(job, of_last.end);
    // Without options, careful steps last until every query has seen a key, and so has a row_max.
    const int sighted = Config::kFeatured ? 0 : lesser(unmasked.begin / kBlockKeys + 1, end);
    const int careful_end = job.careful ? end : sighted;
    walk_.block = uniform(job.blocks.begin);
    walk_.careful_end = uniform(careful_end);
    walk_.unmasked_begin = uniform(ceil_div(unmasked.begin, kBlockKeys));
    walk_.unmasked_end = uniform(lesser(unmasked.end / kBlockKeys, end));
    walk_.end = uniform(end);
    walk_.skipped = uniform(job.blocks.end - end);
#pragma unroll
    for (int r = 0; r < 2 && !Config::kFeatured; ++r) walk_.keys[r] = keys_in(fragment_row(r));
    if constexpr (Config::kFeatured) rows_.begin_tile(job, walk_.block * kBlockKeys);

    query_ring().await(tiles_++);
    if constexpr (Config::kQueriesInRegisters) {
      query_tile().read(warp_ % 4 * kWarpRows, queries_);
      wgmma::pin(queries_);
      query_ring().release_to_tma(tiles_ - 1);
    }
    shared_.k_ring.await(blocks_);
  }

  FA_DEVICE void end_tile(uint32_t job) {
    rows_.finish_tile(shared_.job(job), softmax_, out_);
    shared_.release_job(job);
    has_output_ = false;
  }

  // Starts this block's Q K^T and the previous block's P V, and waits for the first.
  FA_DEVICE void start_both() {
    ping_pong_.take();
    start_scores();
    start_output();
    ping_pong_.pass();
    look_ahead();
    finish_scores<1>();
  }

  FA_DEVICE void look_ahead() {
    if constexpr (Config::kFeatured) walk_.next = rows_.look_ahead(walk_.block, blocks_);
  }

  // ptxas would hoist the wait for P V above the softmax that should overlap it, but moves nothing
  // across an mbarrier wait. So the wait for the next K goes here.
  FA_DEVICE void await_next_keys() {
    wgmma::pin(scores_);
    if (walk_.block + 1 < walk_.end) shared_.k_ring.await(blocks_ + 1);
  }

  FA_DEVICE void start_scores() {
    const auto keys = wgmma::leading<Config::kHeadSize>(shared_.k[shared_.k_ring.stage(blocks_)]);
    if constexpr (Config::kQueriesInRegisters) {
      wgmma::start<kType>(scores_, queries_, keys);
    } else {
      wgmma::start<kType>(scores_, wgmma::rows_of(query_tile()), keys);
    }
  }

  template <int kLater>
  FA_DEVICE void finish_scores() {
    wgmma::finish<kLater>(scores_);
    shared_.k_ring.release(blocks_);
    if (!Config::kQueriesInRegisters && walk_.block + 1 == walk_.end) {
      query_ring().release(tiles_ - 1);
    }
  }

  // O += P V, for the previous block.
  FA_DEVICE void start_output() {
    shared_.v_ring.await(blocks_ - 1);
    const auto& values = shared_.v[shared_.v_ring.stage(blocks_ - 1)];
    wgmma::start<kType>(out_, weights_, wgmma::columns_of(values), has_output_);
    has_output_ = true;
  }

  template <int kLater = 0>
  FA_DEVICE void finish_output() {
    wgmma::finish<kLater>(out_);
    shared_.v_ring.release(blocks_ - 1);
  }

  FA_DEVICE Rescale careful_softmax() {
    const int key = walk_.block * kBlockKeys;
    // Where quick steps follow, it rounds as they do, so that large scores get the same weights.
    const bool fuses_scale = Config::kFusesScale && walk_.careful_end < walk_.end;
    if constexpr (Config::kFeatured) {
      rows_.make_scores(scores_, key);
    } else if (!fuses_scale) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores_.scale_row(r, params_.scale_log2);
    }
    if (straddles_band()) mask();
    const Rescale rescale =
        Config::kFusesScale ? softmax_.absorb_fused(scores_, fuses_scale ? params_.scale_log2 : 1)
                            : softmax_.absorb(scores_);
    if constexpr (Config::kFeatured) rows_.drop(scores_, key);
    return rescale;
  }

  FA_DEVICE bool straddles_band() const {
    return walk_.block < walk_.unmasked_begin || walk_.block >= walk_.unmasked_end;
  }

  FA_DEVICE void mask() {
    const int key = walk_.block * kBlockKeys;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = Config::kFeatured ? rows_.keys_of(shared_.job(jobs_),
                                                           warp_ % 4 * kWarpRows + fragment_row(r))
                                           : walk_.keys[r];
      scores_.keep_columns(r, {keys.begin - key, keys.end - key});
    }
  }

  // Ends a block: P stays in registers for the next step's P V.
  FA_DEVICE void keep_weights() {
    scores_.template round_into<kType>(weights_);
    walk_.block = Config::kFeatured ? walk_.next : walk_.block + 1;
    ++blocks_;
  }

  FA_DEVICE auto& query_ring() { return shared_.q_ring[warp_ / 4]; }
  FA_DEVICE auto& query_tile() { return shared_.q[warp_ / 4]; }

  const Params& params_;
  Shared& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups> ping_pong_;
  TileRows rows_;

  // Positions in the rings: current job, tiles begun, current block.
  uint32_t jobs_ = 0;
  uint32_t tiles_ = 0;
  uint32_t blocks_ = 0;

  Walk walk_;
  bool has_output_ = false;
  bool has_blind_rows_;  // only with options
  SoftmaxIn<Config::kUnits> softmax_;
  PackedFragment<Config::kHeadSize> queries_;
  Fragment<kBlockKeys> scores_;
  PackedFragment<kBlockKeys> weights_;
  Fragment<Config::kValueSize> out_;
};

}  // namespace flashattn::gpu::nvidia::sm90
