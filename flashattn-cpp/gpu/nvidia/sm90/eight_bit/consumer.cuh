// The 8-bit main loop of one consumer warpgroup. Steps are careful or quick as in
// forward/consumer.cuh. See docs/kernels/eight-bit.md for the schedule.
#pragma once

#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/sm90/eight_bit/cursor.cuh"
#include "gpu/nvidia/sm90/eight_bit/epilogue.cuh"
#include "gpu/nvidia/sm90/eight_bit/queries.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class EightBitConsumer {
 public:
  FA_DEVICE EightBitConsumer(const EightBitParams& params, EightBitShared<Config>& shared, int warp)
      : params_(params), a_(params.a), shared_(shared), warp_(warp) {}

  FA_DEVICE void run() {
#pragma unroll 1
    for (uint32_t n = 0;; ++n) {
      const Job::Kind kind = shared_.await_job(n);
      if (kind == Job::kStop) break;
      if (kind == Job::kTile) run_tile(shared_.job(n));
      shared_.release_job(n);
    }
    await_stores();
  }

 private:
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockSteps = Config::kBlockSteps;
  static constexpr int kLastPart = kBlockSteps - 1;  // a step's "part" is its place in its block
  static_assert(kBlockSteps <= 2);
  static constexpr int kHalfInterval = Config::kHalfInterval;
  using Intervals = typename EightBitShared<Config>::Intervals;

  // A warpgroup's steps through a tile's keys.
  struct Walk {
    int step;
    int next;
    int begin;
    int end;
    int careful_end;  // a step is careful if the one before it was not past this
    Range unmasked;   // those that need no mask
    int usual_end;    // of those that may be usual; 0 until the careful ones have ended
  };

  FA_DEVICE void run_tile(Job& job) {
    plan_walk(job);
    take_queries(job);
    skip_blocks(lesser(walk_.begin, walk_.end));
    Intervals earlier(shared_.buffers[warp_].sums, shared_.softmaxes[warp_]);
    softmax_ = {};
    if (walk_.step < walk_.end) {
      first_step(job);
#pragma unroll 1
      while (walk_.step < walk_.end) {
        if (part() == kLastPart) take_usual_steps(earlier);
        if (walk_.step < walk_.end) any_step(job, earlier);
      }
      drain();
    } else {
      out_ = {};
    }
    finish_tile(params_, shared_, job, warp_, earlier, softmax_, out_);
    skip_blocks(uniform(job.blocks.end) * kBlockSteps);
  }

  FA_DEVICE void first_step(const Job& job) {
    block_.await(shared_.k_ring);
    start_products<false>(0);
    out_ = {};
    wgmma::pin(out_);
    finish_products<0>(0);
    const Arrival next = expect_next(0);
    Rescale unused;
    prepare_scores(job, true, unused);
    add_to_row_sums(exponents_.weigh(products_));
    exponents_.follow(softmax_);
    round_weights(products_, weights_);
    // With nothing carried over, the first interval is half as long.
    interval_steps_ = check_at_ = kHalfInterval + 1;
    await_next(next, 0);
    end_step(0);
  }

  FA_DEVICE void any_step(const Job& job, Intervals& earlier) {
    const int own = part();
    start_both<false>(own);
    const Arrival next = expect_next(own);
    const bool careful = walk_.usual_end == 0;
    Rescale rescale{{1, 1}};
    prepare_scores(job, careful, rescale);
    WeightSums sums = make_weights(next, own);
    if (careful) {
      rescale.apply(out_);
      exponents_.follow(softmax_);
    }
    keep_weights(sums, earlier);
    if (has_jumped(rescale)) check_at_ = interval_steps_;
    end_step(own);
  }

  // The fast path, for quick steps without a mask or e5m2.
  FA_DEVICE void take_usual_steps(Intervals& earlier) {
#pragma unroll 1
    while (walk_.step < walk_.usual_end) {
      usual_step(kLastPart, earlier);
      if (kBlockSteps == 1) continue;
      if (walk_.step >= walk_.usual_end) break;
      usual_step(0, earlier);
    }
    __syncwarp();
  }

  FA_DEVICE void usual_step(int part, Intervals& earlier) {
    start_both<true>(part);
    WeightSums sums = make_weights(expect_next(part), part);
    keep_weights(sums, earlier);
    end_step(part);
  }

  // Rounding overwrites the operand of the previous step's P V, and so waits for that.
  FA_DEVICE WeightSums make_weights(const Arrival& next, int part) {
    const WeightSums sums = exponents_.weigh(products_);
    await_next(next, part);
    finish_output(part);
    round_weights(products_, weights_);
    wgmma::pin(weights_);
    return sums;
  }

  // Applies any mask. Only a careful step finds the maximum.
  FA_DEVICE void prepare_scores(const Job& job, bool careful, Rescale& rescale) {
    const bool is_masked = !walk_.unmasked.contains(walk_.step);
    if (careful || is_masked) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int i = 0; i < products_.kPerRow; ++i)
          products_.at(r, i) = unfused_product(products_.at(r, i), exponents_.factors[r]);
        exponents_.factors[r] = 1;
      }
    }
    if (is_masked) mask(job);
    if (careful) {
      rescale = subtract_maxima(softmax_, products_);
      exponents_.shifts[0] = exponents_.shifts[1] = kLog2RowMaxWeight;
      if (walk_.step >= walk_.careful_end)
        walk_.usual_end = params_.has_e5m2 ? 1 : greater(walk_.unmasked.end, 1);
    }
  }

  // Rows past the last query repeat it.
  FA_DEVICE void mask(const Job& job) {
    const int key = walk_.step * kStepKeys;
    const int first = job.first_query + warp_ * kWarpRows;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys =
          job.sequence.keys_of(lesser(first + fragment_row(r), job.sequence.q_len - 1));
      products_.keep_columns(r, {keys.begin - key, keys.end - key});
    }
    if (params_.splits_tiles)
      hide_blocks(products_, a_, job.sequence, job.batch, job.head, first, key);
  }

  // Call it when the output has all earlier steps.
  FA_DEVICE void keep_weights(WeightSums& sums, Intervals& earlier) {
    if (any_lane(sums.may_overflow() || interval_steps_ == check_at_)) check(sums, earlier);
    add_to_row_sums(sums);
    ++interval_steps_;
  }

  // Begins a new interval when that is due. Halfway, and after a jump, it does so if the sum so far
  // would swamp weights like the step's. Moves row_max if they do not suit e4m3.
  FA_DEVICE void check(WeightSums& sums, Intervals& earlier) {
    const bool is_due = interval_steps_ == 2 * kHalfInterval;
    const bool is_asked = interval_steps_ == check_at_;
    if (is_due) interval_steps_ = 0;
    check_at_ = interval_steps_ < kHalfInterval ? kHalfInterval : 2 * kHalfInterval;
    bool swamps = false;
    bool falls[2];
    Rescale carried;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = sum_across<4>(sums.rows[r]);
      const float coming = kHalfInterval * total;
      const float so_far = fabsf(sum_across<4>(softmax_.row_sum[r]));
      falls[r] = is_asked && 0 < total && total < kFaintSum;
      swamps |= is_asked && 0 < total && so_far > 0.75F * coming;
      carried.factor[r] = falls[r] || so_far > 2 * coming ? 0 : kCarriedOver;
    }
    const bool begins = any_lane(is_due || swamps || falls[0] || falls[1]);
    const bool moves = any_lane(sums.may_overflow() || falls[0] || falls[1]);

    if (!begins && !moves) return;

    float row_max[] = {softmax_.row_max[0], softmax_.row_max[1]};
    Rescale rescale{{1, 1}};
    if (moves) {
      rescale = correct_row_max(row_max, products_, sums, falls);
      round_weights(products_, weights_);
      if (has_jumped(rescale)) check_at_ = interval_steps_ + 1;
    }
    if (begins) earlier.take(softmax_, out_, carried);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (begins) rescale.factor[r] *= carried.factor[r];
      softmax_.row_max[r] = row_max[r];
      softmax_.row_sum[r] *= rescale.factor[r];
    }
    rescale.apply(out_);
    exponents_.follow(softmax_);
  }

  FA_DEVICE void add_to_row_sums(const WeightSums& sums) {
    softmax_.row_sum[0] += sums.rows[0];
    softmax_.row_sum[1] += sums.rows[1];
  }

  FA_DEVICE void end_step(int part) {
    walk_.step = walk_.next;
    if (part != kLastPart) return;
    previous_ = block_;
    block_ = block_.next();
  }

  // Starts this step's Q K^T and the previous step's P V, and waits for the first. So the softmax
  // overlaps the second.
  template <bool kUsual>
  FA_DEVICE void start_both(int part) {
    if constexpr (kBlockSteps == 1) {
      const Arrival values = previous_.expect(shared_.v_ring);
      start_products<kUsual>(part);
      values.await();
    } else {
      start_products<kUsual>(part);
    }
    start_output<kUsual>(part);
    finish_products<1>(part);
  }

  template <bool kUsual>
  FA_DEVICE void start_products(int part) {
    note_ = shared_.steps[block_.stage][part];
    const auto keys = wgmma::rows_of(shared_.k[block_.stage], part * kStepKeys);
    if constexpr (Config::kIntegers) {
      wgmma::start_keys<kHeadSize>(integers_, queries_, keys);
    } else {
      wgmma::start_keys<kHeadSize, kUsual>(products_, queries_, keys, a_);
    }
  }

  template <int kLater>
  FA_DEVICE void finish_products(int part) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      exponents_.factors[r] = unfused_product(query_factors_[r], note_.key_scale);
    if (kHeadSize == 256) exponents_.follow(softmax_);  // it lacks the registers to keep the shifts
    walk_.next = part == kLastPart ? uniform(note_.next) : walk_.step + 1;
    if constexpr (Config::kIntegers) {
      wgmma::finish<kLater>(integers_);
#pragma unroll
      for (int i = 0; i < kStepKeys / 2; ++i) products_.x[i] = __int2float_rn(integers_.x[i]);
    } else {
      wgmma::finish<kLater>(products_);
    }
    if (part == kLastPart) block_.release(shared_.k_ring);
  }

  // What the next step needs first.
  FA_DEVICE Arrival expect_next(int part) {
    return part == kLastPart ? block_.next().expect(shared_.k_ring) : block_.expect(shared_.v_ring);
  }

  // This also keeps ptxas from hoisting the wait for P V above the softmax.
  FA_DEVICE void await_next(const Arrival& next, int part) {
    wgmma::pin(products_);
    next.await(part != kLastPart || walk_.next < walk_.end);
  }

  // O += P V, for the step before the one with this part.
  template <bool kUsual>
  FA_DEVICE void start_output(int part) {
    const auto& values = shared_.v[part == 0 ? previous_.stage : block_.stage][kLastPart - part];
    wgmma::start_values(out_, weights_, values, kUsual ? Type::kE4m3 : a_.v.type);
  }

  FA_DEVICE void finish_output(int part) {
    wgmma::finish<0>(out_);
    if (part == 0) previous_.release(shared_.v_ring);
  }

  // If the walk ends within a block, skip_blocks releases that.
  FA_DEVICE void drain() {
    if (kBlockSteps == 1) previous_.await(shared_.v_ring);
    start_output<false>(part());
    finish_output(part());
  }

  // Releases the blocks that end before a step.
  FA_DEVICE void skip_blocks(int end) {
#pragma unroll 1
    for (; walk_.step / kBlockSteps < end / kBlockSteps; block_ = block_.next()) {
      block_.await(shared_.k_ring);
      walk_.step = uniform(shared_.steps[block_.stage][kLastPart].next);
      block_.release(shared_.k_ring);
      block_.await(shared_.v_ring);
      block_.release(shared_.v_ring);
    }
    __syncwarp();
  }

  FA_DEVICE void plan_walk(const Job& job) {
    const Sequence sequence = job.sequence;
    const int first = job.first_query + warp_ / 4 * kWarpgroupRows;
    const int last = lesser(first + kWarpgroupRows, sequence.q_len) - 1;
    const Range of_first = sequence.keys_of(lesser(first, last));
    const Range of_last = sequence.keys_of(last);
    const bool sees_keys = first < queries_of(params_, job).end && of_first.begin < of_last.end;
    const int end = lesser(ceil_div(of_last.end, kStepKeys), job.blocks.end * kBlockSteps);
    walk_.step = uniform(job.blocks.begin * kBlockSteps);
    walk_.begin = uniform(of_first.begin / kStepKeys);
    walk_.end = uniform(sees_keys ? end : 0);
    // By then, every query has seen a key, and so has a row_max.
    walk_.careful_end =
        uniform(is_careful(a_, job) || params_.splits_tiles ? end : of_last.begin / kStepKeys);
    walk_.unmasked = {uniform(ceil_div(of_last.begin, kStepKeys)),
                      uniform(params_.splits_tiles ? 0 : lesser(of_first.end / kStepKeys, end))};
    walk_.usual_end = 0;
  }

  FA_DEVICE void take_queries(const Job& job) {
    auto& ring = shared_.q_ring[warp_ / 4];
    const int row = warp_ * kWarpRows;
    float* const terms = &shared_.query_terms[row];
    ring.await(tiles_);
    float2 scales;
    if (is_from_precision(a_)) {
      scales = quantize_queries<Config::kIntegers ? Type::kInt8 : Type::kE4m3, kHeadSize>(
          a_, job, row, queries_, needs_row_state(a_) ? terms : nullptr);
    } else {
      shared_.q[warp_ / 4].read(row % kWarpgroupRows, queries_);
      scales = {terms[fragment_row(0)], terms[fragment_row(1)]};
    }
    wgmma::pin(queries_);
    query_factors_[0] = scales.x * params_.scale_log2;
    query_factors_[1] = scales.y * params_.scale_log2;
    ring.release_to_tma(tiles_++);
  }

  FA_DEVICE int part() const { return walk_.step & kLastPart; }

  const EightBitParams& params_;
  const Attention& a_;
  EightBitShared<Config>& shared_;
  const int warp_;

  // Positions in the rings.
  uint32_t tiles_ = 0;
  Cursor<Config::kStages> block_;
  Cursor<Config::kStages> previous_;

  Walk walk_;
  StepNote note_;
  int interval_steps_;  // so far
  int check_at_;        // the lane wants a check when there are so many

  float query_factors_[2];  // the scales of the lane's queries, times the softmax's in base 2
  Exponents exponents_;
  Softmax softmax_;
  PackedFragment<kHeadSize / 2> queries_;
  PackedFragment<2 * kStepKeys> integers_;  // has a register for each product
  StepScores products_;
  StepWeights weights_;
  Fragment<kHeadSize> out_;
};

}  // namespace flashattn::gpu::nvidia::sm90
