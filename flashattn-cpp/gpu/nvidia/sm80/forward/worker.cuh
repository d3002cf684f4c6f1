// The forward main loop of one warp, which has one or two slabs of 16 queries. "Weights" are the
// unnormalised P. See docs/kernels/sm80.md for the schedule.
#pragma once

#include "gpu/nvidia/sm80/forward/half_sums.cuh"
#include "gpu/nvidia/sm80/forward/shared.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// The Job says which queries and heads the rows are, modifies their scores and stores them.
template <class Config, class Job>
class ForwardWorker {
 public:
  using Params = typename Job::Params;

  FA_DEVICE ForwardWorker(const Params& params, ForwardShared<Config, Job>& shared)
      : params_(params), a_(params.a), shared_(shared), job_(shared.job) {}

  FA_DEVICE void run() {
    for (int quick_end = kHasQuickSteps ? uniform(job_.quick.end) : 0;; quick_end = 0) {
      attend(quick_end);
      if (quick_end == 0 || !any_overflowed()) break;
    }
    // nvcc would not unroll a loop here, and then keeps the output in local memory.
    job_.store(params_, first_row(), softmax_[0], out_[0]);
    if constexpr (kSlabs == 2) job_.store(params_, first_row() + kWarpRows, softmax_[1], out_[1]);
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr float kLargestWeight =
      Config::kHalfSums ? kLargestHalfSumsWeight : kLargestFp16Weight;
  static constexpr Units kUnits = Config::kFeatured ? Units::kNatural : Units::kBase2;
  static constexpr bool kHasQuickSteps = !Config::kFeatured || Job::kDropsQuickly;
  using Scores = Fragment<kBlockKeys>;

  FA_DEVICE void attend(int quick_end) {
    clear(out_);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) softmax_[slab] = {};
    if (uniform(job_.keys.size()) == 0) return;
    key_ = uniform(job_.keys.begin) / kBlockKeys * kBlockKeys;
    end_ = uniform(job_.keys.end);
    stage_ = 0;
    if constexpr (Config::kFeatured) job_.begin(walk_, key_);
    load_first();
    do {
      careful_step();
      if constexpr (kHasQuickSteps) {
        if (has_rows() && key_ == uniform(job_.quick.begin)) {
#pragma unroll 1
          while (key_ < quick_end && !has_left_range()) {
            if constexpr (Config::kHalfSums) {
              half_sums_step();
            } else {
              quick_step();
            }
          }
          if constexpr (kType == Type::kBf16) condemn_huge_sums();
        }
      }
    } while (key_ < end_);
  }

  // A careful step is the usual online softmax: it updates row_max and rescales the output.
  FA_DEVICE void careful_step() {
    const auto [any, all] = job_.sight(params_, first_row(), kSlabs * kWarpRows);
    const bool seen = uniform(key_ < any.end && any.begin < key_ + kBlockKeys) != 0;
    const bool masked = uniform(key_ < all.begin || all.end < key_ + kBlockKeys) != 0;
    if constexpr (Config::kFeatured)
      next_key_ = job_.look_ahead(params_, walk_, first_row(), key_, end_);
    Scores scores[kSlabs];
    await_keys();
    if (seen) multiply_keys(scores);
    await_values();
    if (seen) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        make_scores(scores[slab], slab, masked);
        softmax_[slab].absorb(scores[slab]).apply(out_[slab]);
        __syncwarp();  // overlapping the slabs would spill a register
        if (Config::kFeatured && a_.dropout) drop(slab, scores[slab]);
      }
      multiply_values(scores);
    }
    advance();
  }

  // A quick step does neither, and keeps the old row_max. any_overflowed checks the result.
  FA_DEVICE void quick_step() {
    if constexpr (Config::kFeatured) next_key_ = key_ + kBlockKeys;
    Scores scores[kSlabs];
    await_keys();
    multiply_keys(scores);
    await_values();
    if constexpr (kType == Type::kFp16) {
      weigh_within_fp16(scores);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) drop(slab, scores[slab]);
      multiply_values(scores);
    } else {
      // 16 x 16 weights at a time, so that few are live in fp32.
      const auto weights = [&](int slab, int step) {
        Fragment<16> square;
#pragma unroll
        for (int i = 0; i < 8; ++i) square.x[i] = scores[slab].x[8 * step + i];
        float added[2];
        weigh(slab, square, added);
        drop(slab, square, 16 * step);
        return round_square<kType>(square, 0);
      };
      multiply<kType, kBlockKeys>(out_, weights, value_operand());
    }
    advance();
  }

  // Does nothing in a plain kernel.
  template <int kColumns>
  FA_DEVICE void drop(int slab, Fragment<kColumns>& weights, int column = 0) const {
    if constexpr (Config::kFeatured)
      job_.drop(params_, weights, first_row() + slab * kWarpRows, key_ + column);
  }

  // Whether the scores are too large for quick steps, or have climbed far above row_max. Each warp
  // chooses for itself, since both kinds of step have the same barriers.
  FA_DEVICE bool has_left_range() const {
    constexpr float kSumPerMax = kLargestBf16Weight / kLargestRowMax;
    float most = 0;
#pragma unroll
    for (const auto& slab : softmax_) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        most = fmaxf(most, fmaf(fabsf(slab.row_max[r]), kSumPerMax, slab.row_sum[r]));
    }
    return any_lane(most > kLargestBf16Weight);
  }

  // Before a careful step rescales them.
  FA_DEVICE void condemn_huge_sums() {
#pragma unroll
    for (auto& slab : softmax_) {
#pragma unroll
      for (float& sum : slab.row_sum) sum = sum < kLargestRescaledSum ? sum : kInfinity;
    }
  }

  // A quick step that sums its block's products in fp16. The sums over blocks stay in fp32.
  FA_DEVICE void half_sums_step() {
    Scores scores[kSlabs] = {};
    await_keys();
    const auto queries = [&, shared = query_operand()](int slab, int i) {
      return Config::kQueriesInRegisters ? queries_[slab][i] : shared(slab, i);
    };
    multiply_in_fp16<kHeadSize, kBlockKeys / 2>(
        scores, queries, right<Over::kColumns>(shared_.stages[stage_].k, lane()),
        // An overflow becomes NaN, since -infinity would hide its key unnoticed.
        [](float /*zero*/, float sum) { return fmaf(sum, 0, sum); });
    await_values();
    weigh_within_fp16(scores);
    multiply_in_fp16<kBlockKeys, 16>(
        out_, [&](int slab, int step) { return round_square<kType>(scores[slab], step); },
        value_operand(), [](float total, float sum) { return total + sum; });
    advance();
  }

  // Turns products into weights, and adds them to row_sum.
  template <int kColumns>
  FA_DEVICE void weigh(int slab, Fragment<kColumns>& products, float (&added)[2]) {
    softmax_[slab].shift(products, Config::kFeatured ? a_.scale : params_.scale_log2);
    Softmax::exponentiate(products, added);
    softmax_[slab].row_sum[0] += added[0];
    softmax_[slab].row_sum[1] += added[1];
  }

  FA_DEVICE void weigh_within_fp16(Scores (&scores)[kSlabs]) {
    float added[kSlabs][2];
    float most = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weigh(slab, scores[slab], added[slab]);
      most = fmaxf(most, fmaxf(added[slab][0], added[slab][1]));
    }
    if (!__any_sync(kAllLanes, most > kLargestWeight)) return;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      softmax_[slab].lower_weights(scores[slab], added[slab], kLargestWeight).apply(out_[slab]);
    }
  }

  // Turns the products of a slab into scores.
  FA_DEVICE void make_scores(Scores& scores, int slab, bool masked) {
    const int row = first_row() + slab * kWarpRows;
    if constexpr (Config::kFeatured) {
      job_.make_scores(params_, scores, row, key_, walk_);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores.scale_row(r, params_.scale_log2);
    }
    if (!masked) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = job_.keys_of(params_, row + fragment_row(r));
      scores.keep_columns(r, {keys.begin - key_, keys.end - key_});
    }
  }

  FA_DEVICE void multiply_keys(Scores (&scores)[kSlabs]) const {
    const auto keys = right<Over::kColumns>(shared_.stages[stage_].k, lane());
    clear(scores);
    if constexpr (Config::kQueriesInRegisters) {
      multiply<kType, kHeadSize>(scores, [&](int slab, int i) { return queries_[slab][i]; }, keys);
    } else {
      multiply<kType, kHeadSize>(scores, query_operand(), keys);
    }
  }

  FA_DEVICE void multiply_values(const Scores (&weights)[kSlabs]) {
    multiply<kType, kBlockKeys>(
        out_, [&](int slab, int step) { return round_square<kType>(weights[slab], step); },
        value_operand());
  }

  FA_DEVICE void load_first() {
    job_.load_queries(
        params_, loader_of<Config::kThreads>(shared_.queries.tile, thread_index(), a_.head_size));
    load_keys(0, key_);
    if constexpr (Config::kStages == 2) load_values(0, key_);
    if constexpr (Config::kQueriesInRegisters) {
      await_tiles();
      const auto queries = query_operand();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; ++i) queries_[slab][i] = queries(slab, i);
      }
    }
  }

  // Each wait is a __syncthreads, after which the buffers read before it are refilled.
  FA_DEVICE void await_keys() {
    await_tiles();
    if constexpr (Config::kStages == 1) {
      load_values(0, key_);
    } else if (next_key() < end_) {
      load_keys(stage_ ^ 1, next_key());
      load_values(stage_ ^ 1, next_key());
    }
  }

  FA_DEVICE void await_values() {
    if constexpr (Config::kStages == 1) {
      await_tiles();
      if (next_key() < end_) load_keys(0, next_key());
    }
  }

  FA_DEVICE int next_key() const { return Config::kFeatured ? next_key_ : key_ + kBlockKeys; }

  FA_DEVICE void advance() {
    key_ = next_key();
    stage_ ^= Config::kStages - 1;
  }

  FA_DEVICE void load_keys(int stage, int key) {
    load_block(shared_.stages[stage].k, a_.k, job_.k, a_.head_size, key);
  }

  FA_DEVICE void load_values(int stage, int key) {
    load_block(shared_.stages[stage].v, a_.v, job_.v, a_.value_size, key,
               SeenKeys::of<Config::kFeatured>(a_, job_.batch, job_.head_of_keys(a_), key));
  }

  // Only the pages of keys that some query sees have been checked.
  template <class Target>
  FA_DEVICE void load_block(Target& tile, const Rows& t, const uint16_t* head, int columns, int key,
                            SeenKeys seen = {}) const {
    const auto loader = loader_of<Config::kThreads>(tile, thread_index(), columns);
    if (Job::kStridesThroughKeys && !a_.pages && seen.has_all<kBlockKeys>(end_ - key))
      return loader.load(head + key * t.token_stride, t.token_stride, end_ - key);
    loader.template gather<Config::kFeatured>({job_.keys.begin - key, end_ - key}, [&](int row) {
      const Slot slot = a_.pages ? a_.pages.slot(job_.batch, key + row) : Slot{0, key + row};
      return seen.has(row) ? head + t.offset(slot.page, slot.token, 0) : nullptr;
    });
  }

  // Whether the tile must be rerun with careful steps only. `residue` sums output * 0, so it stays
  // 0 unless there is a NaN or an infinity.
  FA_DEVICE bool any_overflowed() const {
    float residue[4] = {};
    bool valid = true;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Config::kValueSize / 2; ++i) {
        residue[i % 4] = fmaf(out_[slab].x[i], 0, residue[i % 4]);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) valid &= softmax_[slab].row_sum[r] < kLargestSum;
    }
    valid &= residue[0] + residue[1] + residue[2] + residue[3] == 0;
    return uniform(__syncthreads_or(has_rows() && !valid)) != 0;
  }

  FA_DEVICE auto value_operand() const {
    return right<Over::kRows>(shared_.stages[stage_].v, lane());
  }

  FA_DEVICE auto query_operand() const {
    return left<Over::kColumns>(shared_.queries.tile, lane(), first_row());
  }

  // A warp without rows only helps to load, in careful steps. The whole warp makes the call.
  FA_DEVICE bool has_rows() const { return job_.has_row(first_row()); }

  // The warp's first row in the tile. Recomputed at each use, to save a register.
  FA_DEVICE static int first_row() {
    return static_cast<int>(thread_index() / kLanes * kSlabs * kWarpRows);
  }

  // Lets addresses be hoisted out of the loop, in the shapes where that spills no register.
  FA_DEVICE static int lane() {
    constexpr bool kHoisted =
        kBlockKeys == 64 && kHeadSize <= (kType == Type::kFp16 || Config::kBlocks > 2 ? 64 : 128);
    return kHoisted ? static_cast<int>(threadIdx.x % kLanes) : lane_index();
  }

  const Params& params_;
  const Attention& a_;
  ForwardShared<Config, Job>& shared_;
  const Job& job_;

  int key_;  // the first of the current block
  int end_;  // of the keys that the tile sees
  int next_key_;
  int stage_;
  typename Job::Walk walk_;  // only with options
  SoftmaxIn<kUnits> softmax_[kSlabs];
  Square queries_[kSlabs][kHeadSize / 16];
  Fragment<Config::kValueSize> out_[kSlabs];
};

}  // namespace flashattn::gpu::nvidia::sm80
