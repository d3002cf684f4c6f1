// The backward main loop of one consumer warpgroup, which has 64 keys of each tile. A step is one
// block of queries in one head. See docs/kernels/sm90.md for the schedule.
#pragma once

#include "gpu/nvidia/backward/key_rows.cuh"
#include "gpu/nvidia/sm90/backward/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class BackwardConsumer {
 public:
  FA_DEVICE BackwardConsumer(const BackwardWork& work, BackwardShared<Config>& shared, int warp)
      : work_(work), shared_(shared), warp_(warp) {}

  FA_DEVICE void run() {
    shared_.for_each_job([&](const KeyJob& job) { run_job(job); });
    if (Config::kKeyStages > 1) flush_dq();
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kKeyColumns = Config::kKeyColumns;
  static constexpr int kBlockQueries = Config::kBlockQueries;
  // The two warpgroups split a block's dQ by rows if it has 128, and else by columns.
  static constexpr bool kSplitsRows = kBlockQueries == 2 * kWarpgroupRows;

  static constexpr bool kLight = Config::kFeatured && !Config::kAllOptions;

  using Shown = ShownQueries<kBlockQueries>;
  using KeyRows = nvidia::KeyRows<kType, Config::kAllOptions>;
  using Scores = Fragment<kBlockQueries>;
  using PackedScores = PackedFragment<kBlockQueries>;
  using Terms = HeldTerms<kBlockQueries>;
  // A warpgroup's part of dQ is a panel. At 192 it has half of the third too, and at 256 two parts.
  static constexpr int kRestColumns = kKeyColumns == 192 ? kPanelColumns / 2 : 0;
  static constexpr int kPendingPart = Config::kDefersQueries ? 0 : 1;
  using QueryGradient = Fragment<kPanelColumns + kRestColumns>;

  // Computes the part of dQ that the last step left to the next.
  FA_DEVICE void flush_dq() {
    if (after_ == After::kNothing) return;
    QueryGradient dq;
    shared_.d_scores_ring.await(steps_ - 1);
    start_dq(dq, steps_ - 1, tiles_ - 1, kPendingPart);
    wgmma::finish<0>(dq);
    shared_.k_ring.release(tiles_ - 1);
    add_dq(dq, steps_ - 1, kPendingPart);
    end_dq(steps_ - 1);
    after_ = After::kNothing;
  }

  FA_DEVICE void run_job(const KeyJob& job) {
    // Avoids a deadlock: an empty job may wait, at dK and dV, for one that needs the pending dQ.
    if (Config::kKeyStages > 1 && uniform(job.blocks.size()) == 0) flush_dq();
    const int row = warp_ * kWarpRows;
    const KeyRows keys(work_, job, job.tile * kBackwardTileKeys + row, lane_);
    dk_ = {};
    dv_ = {};
    terms_ = {};
    follow_steps(job, [&](Step step) {
      const bool first = after_ != After::kSameJob;
      if (first) {
        shared_.k_ring.await(tiles_);
        if (Config::kMakesKeys) shared_.v_ring.await(tiles_);
      }
      if constexpr (Config::kDefersQueries) {
        deferring_step(keys, step, first);
      } else if constexpr (Config::kMakesKeys) {
        keys_step(keys, step, first);
      } else {
        values_step(keys, step, first);
      }
      ++steps_;
      tiles_ += step.last ? 1 : 0;
      after_ = step.last ? After::kOtherJob : After::kSameJob;
    });
    if constexpr (!Config::kMakesKeys) {
      flush_dv();
    } else if (Config::kKeyStages == 1) {
      flush_dq();  // since the next job needs the buffer of K
    }
    if constexpr (Config::kMakesValues) {
      finish_keys<kType, true, kKeyColumns + kValueSize>(work_, job, dv_, row);
    }
    if constexpr (Config::kMakesKeys) {
      finish_keys<kType, false, kKeyColumns + kValueSize>(work_, job, dk_, row);
    }
  }

  // Calls use(step) for each of a job's. With options, only the producers read the tile map.
  template <class Use>
  FA_DEVICE void follow_steps(const KeyJob& job, const Use& use) {
    if constexpr (Config::kFeatured) {
#pragma unroll 1
      for (bool last = uniform(job.blocks.size()) == 0; !last;) {
        shared_.first_ring().await(steps_);
        const Step step = shared_.notes[stage()].step;
        last = any_lane(step.last);
        use(Step{step.head, step.block, last, any_lane(step.plain)});
      }
    } else {
      for_each_step<Config>(work_, job, use);
    }
  }

  // dQ needs both warpgroups' dS, so each step computes the previous step's. If none is pending,
  // the product still runs, on stale buffers, and its result is discarded.
  //
  // While wgmma reads shared memory, any other access takes some 200 clocks. So barriers are tested
  // and terms are read where the warp has to wait for a product anyway.
  FA_DEVICE void deferring_step(const KeyRows& keys, Step step, bool first) {
    Scores scores;
    Scores d_scores;
    if (first || !Config::kLooksAhead) await_queries(keys, steps_);
    start_scores(scores);
    start_d_scores(d_scores);
    const QueryColumns columns = columns_of(step);
    const Shown shown = masks_of(keys, columns);
    wgmma::finish<1>(scores);
    begin_weights(keys, scores, columns, shown);
    if constexpr (Config::kHoldsTerms) terms_ = keys.template hold<kBlockQueries>(columns.deltas);
    // ptxas would hoist the next wgmma wait, but not across an mbarrier wait.
    wgmma::pin(scores);
    shared_.d_scores_ring.await(steps_ - 1);
    wgmma::finish<0>(d_scores);
    if (!Config::kLooksAhead && step.last) shared_.v_ring.release(tiles_);
    finish_weights(keys, scores, d_scores, columns);
    PackedScores weights = rounded(scores);
    PackedScores d_weights = rounded(d_scores);
    write_d_scores(d_weights);

    QueryGradient dq;
    start_dq(dq, steps_ - 1, first ? tiles_ - 1 : tiles_);
    if (Config::kLooksAhead && step.last) shared_.v_ring.release(tiles_);
    float* open_sums = Config::kLooksAhead ? look_at_turn(first) : nullptr;
    if constexpr (Config::kMakesValues) start_dv(weights, steps_);
    start_dk(d_weights);
    wgmma::finish<Config::kMakesValues ? 2 : 1>(dq);
    publish_d_scores();
    if (Config::kLooksAhead && !first && all_lanes(open_sums != nullptr)) {
      add_to_open_sums(dq, open_sums);
      end_dq(steps_ - 1);
    } else if (after_ != After::kNothing) {
      if (first) shared_.k_ring.release(tiles_ - 1);
      add_dq(dq, steps_ - 1);
      end_dq(steps_ - 1);
    }
    terms_ = {};  // or they would keep their registers through the products
    if (Config::kLooksAhead && !step.last) await_queries(keys, steps_ + 1);
    wgmma::finish<0>(dk_);
    if constexpr (Config::kMakesValues) wgmma::pin(dv_);
    shared_.q_ring.release(steps_);
  }

  // For Q and the row terms, and with kDefersQueries for dO.
  FA_DEVICE void await_queries(const KeyRows& keys, uint32_t step) {
    shared_.q_ring.await(step);
    if constexpr (Config::kHoldsTerms) {
      terms_ = keys.template hold<kBlockQueries>(shared_.row_terms[shared_.q_ring.stage(step)][0]);
    }
  }

  // As in forward, P is computed during the previous step's dV.
  FA_DEVICE void values_step(const KeyRows& keys, Step step, bool first) {
    Scores scores;
    Scores unused{};
    await_queries(keys, steps_);
    const QueryColumns columns = columns_of(step);
    const Shown shown = masks_of(keys, columns);
    if (first) {
      start_scores(scores);
      wgmma::finish<0>(scores);
    } else {
      start_scores(scores);
      start_pending_dv();
      wgmma::finish<1>(scores);
    }
    if (step.last) shared_.k_ring.release(tiles_);
    begin_weights(keys, scores, columns, shown);
    finish_weights(keys, scores, unused, columns);
    // This wait is over already, but keeps ptxas from hoisting the next.
    wgmma::pin(scores);
    shared_.q_ring.await(steps_);
    shared_.q_ring.release_to_tma(steps_);
    wgmma::finish<0>(dv_);
    if (!first) shared_.d_out_ring().release(steps_ - 1);
    weights_ = rounded(scores);
  }

  FA_DEVICE void start_pending_dv() {
    shared_.d_out_ring().await(steps_ - 1);
    start_dv(weights_, steps_ - 1);
  }

  FA_DEVICE void flush_dv() {
    if (after_ == After::kNothing) return;
    start_pending_dv();
    wgmma::finish<0>(dv_);
    shared_.d_out_ring().release(steps_ - 1);
    after_ = After::kNothing;
  }

  // Q and dO have one stage each, and are used in an order that leaves time to refill them. Each
  // part of dQ is added during a product: the first during dK, and the second during the next
  // step's dP. A job's first step has no such part, and discards what it computes.
  FA_DEVICE void keys_step(const KeyRows& keys, Step step, bool first) {
    Scores scores;
    Scores d_scores;
    QueryGradient dq;
    start_dq(dq, steps_ - 1, tiles_, 1);
    shared_.d_out_ring().await(steps_);
    start_d_scores(d_scores);
    wgmma::finish<1>(dq);
    if (!first) {
      add_dq(dq, steps_ - 1, 1);
      end_dq(steps_ - 1);
    }
    shared_.q_ring.await(steps_);
    start_scores(scores);
    const QueryColumns columns = columns_of(step);
    const Shown shown = masks_of(keys, columns);
    wgmma::finish<1>(d_scores);
    shared_.d_out_ring().release(steps_);
    if (step.last) shared_.v_ring.release(tiles_);
    wgmma::finish<0>(scores);
    begin_weights(keys, scores, columns, shown);
    finish_weights(keys, scores, d_scores, columns);
    PackedScores d_weights = rounded(d_scores);
    write_d_scores(d_weights);
    publish_d_scores();

    shared_.d_scores_ring.await(steps_);
    start_dq(dq, steps_, tiles_);
    start_dk(d_weights);
    wgmma::finish<1>(dq);
    add_dq(dq, steps_);
    wgmma::finish<0>(dk_);
    shared_.q_ring.release(steps_);
  }

  // Call once Q has arrived, and during a product, which hides the latency of its load.
  FA_DEVICE QueryColumns columns_of(Step step) const {
    const auto& terms = shared_.row_terms[stage()];
    return QueryColumns::of(step.head, step.block * kBlockQueries, terms[0], terms[1], step.plain);
  }

  // Likewise during a product.
  FA_DEVICE Shown masks_of(const KeyRows& keys, const QueryColumns& columns) const {
    const Attention& a = work_.call.a;
    if (!kLight || columns.plain || (a.mask.data == nullptr && !a.ranges)) return {};
    return keys.template read_masks<kBlockQueries>(shared_.notes[stage()].tables, columns.first);
  }

  FA_DEVICE void begin_weights(const KeyRows& keys, Scores& scores, const QueryColumns& columns,
                               const Shown& shown) {
    if constexpr (kLight) {
      keys.begin_with_tables(scores, columns, shown, [&](float factor) {
        if constexpr (Config::kStagesBias) {
          add_staged_bias(scores, factor);
        } else {
          keys.add_bias(scores, factor, columns);
        }
      });
    } else if constexpr (Config::kHoldsTerms) {
      keys.begin(scores, columns, terms_);
    } else {
      keys.begin(scores, columns);
    }
  }

  FA_DEVICE void finish_weights(const KeyRows& keys, Scores& scores, Scores& d_scores,
                                const QueryColumns& columns) const {
    if constexpr (Config::kDrops) {
      keys.finish_with_dropout(scores, d_scores, columns, shared_.notes[stage()].nonce);
    } else if constexpr (Config::kHoldsTerms) {
      keys.finish(scores, d_scores, terms_);
    } else {
      keys.finish(scores, d_scores, columns);
    }
  }

  FA_DEVICE void add_staged_bias(Scores& scores, float factor) {
    shared_.bias_ring.await(biases_);
#pragma unroll
    for (int query = 0; query < kBlockQueries; query += 16) {
      PackedFragment<16> bias;
      shared_.bias.read_transposed(query, warp_ * kWarpRows, bias);
      add_bias<kType>(scores, query, factor, bias);
    }
    wgmma::pin(scores);
    shared_.bias_ring.release_to_tma(biases_++);
  }

  // S^T = K * Q^T
  FA_DEVICE void start_scores(Scores& scores) {
    const auto& k = shared_.k[shared_.k_ring.stage(tiles_)];
    wgmma::start<kType>(scores, wgmma::leading<kHeadSize>(k, first_key()),
                        wgmma::leading<kHeadSize>(shared_.q[stage()]));
  }

  // dP^T = V * dO^T
  FA_DEVICE void start_d_scores(Scores& d_scores) {
    wgmma::start<kType>(d_scores, wgmma::leading<kValueSize>(shared_.v, first_key()),
                        wgmma::leading<kValueSize>(shared_.d_out[stage()]));
  }

  // dV += P^T * dO
  FA_DEVICE void start_dv(PackedScores& weights, uint32_t step) {
    const auto& d_out = shared_.d_out[shared_.q_ring.stage(step)];
    wgmma::start<kType>(dv_, weights, wgmma::columns_of(d_out), true);
  }

  // dK += dS^T * Q
  FA_DEVICE void start_dk(PackedScores& d_weights) {
    wgmma::start<kType>(dk_, d_weights, wgmma::columns_of(shared_.q[stage()]), true);
  }

  // dQ = dS * K, over the keys of both warpgroups.
  FA_DEVICE void start_dq(QueryGradient& dq, uint32_t step, uint32_t tile, int part = 0) {
    if constexpr (Config::kMakesKeys) {
      const auto d_scores = wgmma::columns_of(shared_.d_scores[step % 2], dq_row());
      const auto& k = shared_.k[shared_.k_ring.stage(tile)];
      wgmma::start<kType>(dq, d_scores,
                          kRestColumns > 0 ? wgmma::columns_of(k, dq_column(part), rest_column())
                                           : wgmma::columns_of(k, dq_column(part)));
    }
  }

  // Calls use(fragment, row, column) for each run of adjacent columns that the warp has of dQ.
  template <class Use>
  FA_DEVICE void for_each_run(const QueryGradient& dq, int part, const Use& use) const {
    const int row = dq_row() + warp_ % 4 * kWarpRows;
    use(dq.template columns<kPanelColumns>(0), row, dq_column(part));
    if constexpr (kRestColumns > 0) {
      use(dq.template columns<kRestColumns>(kPanelColumns), row, rest_column());
    }
  }

  FA_DEVICE void add_dq(const QueryGradient& dq, uint32_t step, int part = 0) {
    shared_.turn_ring.await(step);
    const QueryTurn& turn = shared_.turns[shared_.turn_ring.stage(step)];
    for_each_run(dq, part, [&](auto term, int row, int column) {
      turn.add<kType, kKeyColumns>(work_.call, term, row, column);
    });
  }

  // The sums of the previous step's turn in this job, if it has begun and only has to add to them;
  // else null.
  FA_DEVICE float* look_at_turn(bool first) const {
    // The lane adds 0, but keeps ptxas from stalling here to fill a uniform register.
    const uint32_t stage = shared_.turn_ring.stage(steps_ - 1) + lane_ / kLanes;
    return shared_.turn_ring.has_arrived(steps_ - 1) && !first ? shared_.open_sums[stage] : nullptr;
  }

  FA_DEVICE void add_to_open_sums(const QueryGradient& dq, float* sums) const {
    for_each_run(dq, 0, [&](auto term, int row, int column) {
      contribute(term, QueryTurn::place<kKeyColumns>(sums, row, column), Turn{},
                 work_.call.a.head_size - column, lane_);
    });
  }

  FA_DEVICE void end_dq(uint32_t step) { arrive_once(shared_.added_ring.barrier(step)); }

  FA_DEVICE void write_d_scores(const PackedScores& d_weights) {
    shared_.d_scores[steps_ % 2].write(warp_ * kWarpRows, 0, d_weights, lane_ % kLanes);
  }

  // The warpgroup's previous dQ must be finished by now. The fence also covers the reads of
  // row_terms, which TMA overwrites once Q is released.
  FA_DEVICE void publish_d_scores() {
    fence_async_proxy();
    arrive_once(shared_.d_scores_ring.barrier(steps_));
  }

  FA_DEVICE static PackedScores rounded(const Scores& scores) {
    PackedScores packed;
    scores.template round_into<kType>(packed);
    return packed;
  }

  FA_DEVICE uint32_t stage() const { return shared_.q_ring.stage(steps_); }
  FA_DEVICE int first_key() const { return warp_ / 4 * kWarpgroupRows; }
  FA_DEVICE int dq_row() const { return kSplitsRows ? warp_ / 4 * kWarpgroupRows : 0; }
  FA_DEVICE int dq_column(int part) const {
    return kSplitsRows ? 0 : (2 * part + warp_ / 4) * kPanelColumns;
  }
  FA_DEVICE int rest_column() const { return 2 * kPanelColumns + warp_ / 4 * kRestColumns; }

  const BackwardWork& work_;
  BackwardShared<Config>& shared_;
  const int warp_;
  // ptxas fetches the lane anew at each use, as slowly as shared memory. If a register is free, the
  // shuffle keeps it there.
  const unsigned lane_ =
      Config::kHoldsTerms ? __shfl_sync(kAllLanes, lane_index(), lane_index()) : lane_index();

  // Positions in the rings: the steps done, and the tiles done that had steps.
  uint32_t steps_ = 0;
  uint32_t tiles_ = 0;
  uint32_t biases_ = 0;
  // What precedes the next step. That step has left a product pending.
  enum class After { kNothing, kOtherJob, kSameJob } after_ = After::kNothing;

  Terms terms_;           // with kHoldsTerms: a step's lse, and then its deltas
  PackedScores weights_;  // in Pass::kValues: the previous step's P
  Fragment<kHeadSize> dk_;
  Fragment<kValueSize> dv_;
};

}  // namespace flashattn::gpu::nvidia::sm90
