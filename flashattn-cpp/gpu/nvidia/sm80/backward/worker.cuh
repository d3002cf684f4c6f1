// The backward main loop. A job is a tile of keys, and jobs add to dQ in *turns* (see
// gpu/nvidia/backward/sums.cuh). See docs/kernels/sm80.md for the schedule.
#pragma once

#include "gpu/nvidia/backward/key_rows.cuh"
#include "gpu/nvidia/sm80/backward/shared.cuh"
#include "gpu/nvidia/sm80/choice.h"

namespace flashattn::gpu::nvidia::sm80 {

template <class Config>
class BackwardWorker {
 public:
  FA_DEVICE BackwardWorker(const BackwardParams& work, BackwardShared<Config>& shared)
      : work_(work), shared_(shared), state_(shared.state), warp_(warp_index()) {}

  // A job's first loads overlap the stores of the one before.
  FA_DEVICE void run() {
    chore(kClaimJob, [&] { claim_next(); });
    __syncthreads();
    for (bool more = load_next(); more;) {
      __syncthreads();
      chore(kClaimJob, [&] { state_.job = state_.next; });
      __syncthreads();
      clear(key_sums_);
      take_steps();
      more = load_next();
      if (sums_values()) {
        finish_job<true>();
      } else {
        finish_job<false>();
      }
    }
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kTileKeys = Config::kTileKeys;
  static constexpr int kBlockQueries = Config::kBlockQueries;
  static constexpr int kScoreSlabs = Config::kScoreSlabs;
  static constexpr int kScoreColumns = Config::kScoreColumns;
  static constexpr int kScoreWarpsDown = kTileKeys / (kScoreSlabs * kWarpRows);
  static constexpr int kKeyWarpsDown = kTileKeys / (Config::kKeySlabs * kWarpRows);
  static constexpr int kQueryWarpsDown = kBlockQueries / (Config::kQuerySlabs * kWarpRows);
  using KeyRows = nvidia::KeyRows<kType, Config::kFeatured, /*kZeroesUnseen=*/true>;
  using PlainRows = nvidia::KeyRows<kType, false>;
  static constexpr bool kDropsQuickly = Config::kFeatured && kHeadSize <= kLargestDroppingHead;

  // Bookkeeping that waits for global memory. Each chore has its own warp, so the waits overlap.
  enum Chore { kAwaitTurn, kEndTurn, kClaimJob };

  FA_DEVICE const KeyJob& job() const { return state_.job; }

  template <class Do>
  FA_DEVICE void chore(Chore which, const Do& act) const {
    if (warp_ != which) return;
    if (lane_index() == 0) act();
    __syncwarp();
  }

  FA_DEVICE void claim_next() {
    const int position = atomicAdd(work_.claimed, 1);
    const bool exists = position < work_.tiling.jobs(work_.call.a);
    state_.has_next = exists;
    if (exists) state_.next = work_.job_at<kType, Config::kFeatured>(position);
  }

  // Starts the next job's first loads, and returns whether there is such a job.
  FA_DEVICE bool load_next() {
    if (uniform(state_.has_next) == 0) return false;
    const KeyJob& next = state_.next;
    if (uniform(next.blocks.size()) > 0) {
      shared_.load_keys(work_.call.a, next);
      const auto load_queries = shared_.query_loader(work_, next, first_step(next));
      load_queries();
    }
    return true;
  }

  // Leaves the next job claimed, and all tiles free.
  FA_DEVICE void take_steps() {
    if (uniform(job().blocks.size()) == 0) {
      chore(kClaimJob, [&] { claim_next(); });
      __syncthreads();
      return;
    }
    const int first_key = job().tile * kTileKeys + score_row();
    const KeyRows rows[] = {{work_, job(), first_key}, {work_, job(), first_key + kWarpRows}};
    const PlainRows plain[] = {{work_, job(), first_key}, {work_, job(), first_key + kWarpRows}};
    Step step = first_step(job());
    do {
      await_tiles();
      if (kDropsQuickly && only_drops(work_.call.a)) {
        const Nonce nonce = work_.call.a.dropout.nonce(job().batch, step.head);
        differentiate(plain, step, [&](const auto& own, auto& x, auto& dx, QueryColumns at) {
          own.finish_with_dropout(x, dx, at, nonce);
        });
      } else {
        differentiate(rows, step, [](const auto& own, auto& x, auto& dx, QueryColumns at) {
          own.finish(x, dx, at);
        });
      }
      __syncthreads();
      do_chores(step);
      step = step_after<Config::kFeatured>(work_, job(), step);
      const auto load_queries = shared_.query_loader(work_, job(), step);
      if constexpr (Config::kFeatured) prefetch_bias(step);
      add_to_keys();
      __syncthreads();
      load_queries();
      add_to_queries();
      parity_ ^= 1;
    } while (uniform(job().heads.end - step.head) > 0);
    await_tiles();
    chore(kEndTurn, [&] { end_previous_turn(); });
  }

  // This step's turn may be read only after the next __syncthreads.
  FA_DEVICE void do_chores(Step step) {
    if (warp_ == kAwaitTurn) {
      const auto turn = QueryTurn::await<kBlockQueries * kHeadSize, Config::kFeatured, true>(
          work_, job(), step.head, step.block);
      chore(kAwaitTurn, [&] { state_.turns[parity_] = turn; });
    }
    chore(kEndTurn, [&] {
      if (!(step == first_step(job()))) end_previous_turn();
    });
    chore(kClaimJob, [&] {
      if (is_last(job(), step)) claim_next();
    });
  }

  // Into L1, during the products before the step.
  FA_DEVICE void prefetch_bias(Step step) const {
    constexpr int kParts = Config::kThreads / kBlockQueries;  // of a query's keys
    const Rows& bias = work_.call.a.bias;
    if (bias.data == nullptr || step.head == job().heads.end) return;
    const auto thread = static_cast<int>(thread_index());
    const int query =
        lesser(step.block * kBlockQueries + thread / kParts, job().sequence.q_len - 1);
#pragma unroll
    for (int column = 0; column < kTileKeys; column += 32 * kParts) {
      const int key = job().tile * kTileKeys + column + thread % kParts * 32 % kTileKeys;
      prefetch_element(bias, job().batch, step.head, query, lesser(key, job().sequence.k_len - 1));
    }
  }

  FA_DEVICE void end_previous_turn() const {
    const QueryTurn& previous = state_.turns[parity_ ^ 1];
    end_turn(previous.counter, previous.turn);
  }

  // Computes P^T and dS^T, from K Q^T and V dO^T, into shared memory.
  template <class Rows, class Finish>
  FA_DEVICE void differentiate(const Rows (&rows)[2], Step step, const Finish& finish) {
    constexpr int kStride = Config::kWarps / kScoreWarpsDown * kScoreColumns;
    int column = warp_ / kScoreWarpsDown * kScoreColumns;
    if (kStride > kBlockQueries && column >= kBlockQueries) return;
    const bool plain = !Config::kFeatured || !work_.call.a.survey ||
                       uniform(is_plain_tile(work_.blocks_of(job()), step.block)) != 0;
#pragma unroll 1
    for (int pass = 0; pass < ceil_div(kBlockQueries, kStride); ++pass, column += kStride) {
      const int lane = lane_index();
      const auto at =
          QueryColumns::of(step.head, step.block * kBlockQueries + column, shared_.terms + column,
                           shared_.terms + kBlockQueries + column, plain);
      Fragment<kScoreColumns> scores[kScoreSlabs] = {};
      Fragment<kScoreColumns> gradients[kScoreSlabs] = {};
      multiply<kType, kHeadSize>(scores, left<Over::kColumns>(shared_.k, lane, score_row()),
                                 right<Over::kColumns>(shared_.q, lane, column));
#pragma unroll
      for (int slab = 0; slab < kScoreSlabs; ++slab) rows[slab].begin(scores[slab], at);
      multiply<kType, kHeadSize>(gradients, left<Over::kColumns>(shared_.v, lane, score_row()),
                                 right<Over::kColumns>(shared_.d_out, lane, column));
#pragma unroll
      for (int slab = 0; slab < kScoreSlabs; ++slab) {
        finish(rows[slab], scores[slab], gradients[slab], at);
      }
#pragma unroll
      for (int slab = 0; slab < kScoreSlabs; ++slab) {
        const int row = score_row() + slab * kWarpRows;
        write_fragment<kType>(shared_.weights, lane, row, column, scores[slab]);
        write_fragment<kType>(shared_.gradients, lane, row, column, gradients[slab]);
      }
    }
  }

  // dv += P^T * d_out, or dk += dS^T * q.
  FA_DEVICE void add_to_keys() {
    const int lane = lane_index();
    multiply<kType, kBlockQueries>(
        key_sums_,
        left<Over::kColumns>(sums_values() ? shared_.weights : shared_.gradients, lane, key_row()),
        right<Over::kRows>(sums_values() ? shared_.d_out : shared_.q, lane, key_column()));
  }

  // dq += dS * k.
  FA_DEVICE void add_to_queries() const {
    const int row = warp_ % kQueryWarpsDown * Config::kQuerySlabs * kWarpRows;
    constexpr int kStride = Config::kWarps / kQueryWarpsDown * Config::kQueryColumns;
    int column = warp_ / kQueryWarpsDown * Config::kQueryColumns;
#pragma unroll 1
    for (int pass = 0; pass < kHeadSize / kStride; ++pass, column += kStride) {
      const int lane = lane_index();
      Fragment<Config::kQueryColumns> terms[Config::kQuerySlabs] = {};
      multiply<kType, kTileKeys>(terms, left<Over::kRows>(shared_.gradients, lane, row),
                                 right<Over::kRows>(shared_.k, lane, column));
      const QueryTurn turn = state_.turns[parity_];
#pragma unroll
      for (int slab = 0; slab < Config::kQuerySlabs; ++slab) {
        turn.add<kType, kHeadSize>(work_.call, terms[slab], row + slab * kWarpRows, column);
      }
    }
  }

  template <bool kOfValues>
  FA_DEVICE void finish_job() {
#pragma unroll
    for (int slab = 0; slab < Config::kKeySlabs; ++slab) {
      finish_keys<kType, kOfValues, 2 * kHeadSize, Config::kKeyColumns, kHeadSize>(
          work_, job(), key_sums_[slab], key_row() + slab * kWarpRows, key_column());
    }
  }

  // Unlike warp_ it is recomputed at each use, so nothing derived from it holds a register.
  FA_DEVICE static unsigned fresh_warp() { return thread_index() / kLanes; }

  // Where the warp tiles start.
  FA_DEVICE int score_row() const {
    return fresh_warp() % kScoreWarpsDown * kScoreSlabs * kWarpRows;
  }
  FA_DEVICE bool sums_values() const { return warp_ >= Config::kWarps / 2; }
  FA_DEVICE int key_row() const {
    return fresh_warp() % kKeyWarpsDown * Config::kKeySlabs * kWarpRows;
  }
  FA_DEVICE int key_column() const {
    return warp_ % (Config::kWarps / 2) / kKeyWarpsDown * Config::kKeyColumns;
  }

  const BackwardParams& work_;
  BackwardShared<Config>& shared_;
  JobState& state_;
  const unsigned warp_;

  int parity_ = 0;  // of the steps taken
  Fragment<Config::kKeyColumns> key_sums_[Config::kKeySlabs];
};

}  // namespace flashattn::gpu::nvidia::sm80
