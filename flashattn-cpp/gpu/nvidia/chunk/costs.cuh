// The model by which keys are split. Time is in steps: one worker's products of a full tile and a
// block. A span of one tile "streams", since it uses each key once; any other "computes".
#pragma once

#include "common/split.h"
#include "gpu/nvidia/chunk/plan.h"

namespace flashattn::gpu::nvidia {

// The sizes of a span that decide its cost.
struct Extent {
  int tiles;
  int steps;
  int mean_steps;

  FA_DEVICE static Extent of(const Span& span) { return {span.tiles, span.steps, span.mean_steps}; }
  FA_DEVICE bool streams() const { return tiles == 1; }
  FA_DEVICE bool operator==(Extent other) const {
    return tiles == other.tiles && steps == other.steps && mean_steps == other.mean_steps;
  }
};

// The steps of all spans in one key head.
struct Load {
  float computed = 0;
  float streamed = 0;
  float read = 0;  // from memory: once for all tiles of a span
  float longest_computed = 0;
  float longest_streamed = 0;

  FA_DEVICE static Load of(Extent span) {
    const auto steps = static_cast<float>(span.steps);
    if (span.tiles == 0) return {};
    if (span.streams()) return {0, steps, steps, 0, steps};
    return {static_cast<float>(span.tiles) * static_cast<float>(span.mean_steps), 0, steps, steps,
            0};
  }

  FA_DEVICE void add(const Load& other) {
    computed += other.computed;
    streamed += other.streamed;
    read += other.read;
    longest_computed = fmaxf(longest_computed, other.longest_computed);
    longest_streamed = fmaxf(longest_streamed, other.longest_streamed);
  }
};

// The jobs in one key head, if spans are split to some limit.
struct Outcome {
  float jobs = 0;
  float work = 0;
  float long_jobs = 0;  // those over half of the limit
  float long_work = 0;
  float longest = 0;
  float split_jobs = 0;

  FA_DEVICE void add(const Outcome& other) {
    jobs += other.jobs;
    work += other.work;
    long_jobs += other.long_jobs;
    long_work += other.long_work;
    longest = fmaxf(longest, other.longest);
    split_jobs += other.split_jobs;
  }
};

class Costs {
 public:
  static constexpr float kSetUp = 0.7F;  // of a job

  FA_DEVICE Costs(const ChunkParams& params, const Load& load)
      : params_(params), share_(fast_divide(params.a.k_heads, params.shape.workers)) {
    // A step from memory, if all workers stream. The more of them compute, the shorter it gets.
    const float saturated =
        fmaxf(fast_divide(params.shape.balance_rows, params.shape.tile_rows), kLeastStreamed);
    const float all = fmaxf(saturated * load.read, load.computed + kLeastStreamed * load.streamed);
    ideal_ = all * share_;
    streamed_step_ = fminf(fast_divide(all - load.computed, fmaxf(load.streamed, 1)), saturated);
    longest_ = fmaxf(load.longest_computed, load.longest_streamed * streamed_step_);
  }

  // The call's time if the work divided evenly, and that of the longest tile.
  FA_DEVICE float ideal() const { return ideal_; }
  FA_DEVICE float longest() const { return longest_; }

  // The parts that keep a span's jobs within a limit. With batch_invariant, its own size decides.
  FA_DEVICE int parts(Extent span, float limit) const {
    if (params_.a.batch_invariant) {
      return clamped(Split::kMostFixedParts / span.tiles, 1,
                     Split::fixed_parts(span.steps * params_.shape.block_keys));
    }
    const int wanted = __float2int_ru(fast_divide(0.999F * span.steps * step(span), limit));
    return clamped(wanted, 1, greater(span.steps / kLeastSteps, 1));
  }

  // Of one of the parts of so many steps.
  FA_DEVICE float job(Extent span, int steps, int parts) const {
    return ceilf(fast_divide(steps - 0.25F, parts)) * step(span) + kSetUp +
           (parts > 1 ? kMerge : 0);
  }

  FA_DEVICE Outcome outcome(Extent span, int spans, float limit) const {
    const int count = parts(span, limit);
    const float jobs = static_cast<float>(span.tiles) * static_cast<float>(count * spans);
    const float work = jobs * job(span, span.mean_steps, count);
    const float longest = job(span, span.steps, count);
    const bool is_long = 2 * longest > fminf(limit, longest_);
    return {jobs, work, is_long ? jobs : 0, is_long ? work : 0, longest, count > 1 ? jobs : 0};
  }

  // Long jobs run in waves, and short ones fill the gaps but leave a ragged end.
  FA_DEVICE float time(const Outcome& all) const {
    if (all.split_jobs > static_cast<float>(params_.most_split_jobs)) return kInfinity;
    const float filled = all.work * share_ + (all.longest - fast_divide(all.work, all.jobs)) / 4;
    const float waves =
        ceilf(0.9999F * all.long_jobs * share_) * fast_divide(all.long_work, all.long_jobs);
    return fmaxf(fmaxf(filled, waves), all.longest);
  }

 private:
  static constexpr float kMerge = 0.5F;          // of a job's partial results
  static constexpr float kLeastStreamed = 0.8F;  // of a step, with memory to itself
  static constexpr int kLeastSteps = 2;          // of a part

  FA_DEVICE float step(Extent span) const { return span.streams() ? streamed_step_ : 1; }

  const ChunkParams& params_;
  const float share_;  // of one key head's work, that each worker has to do in all heads
  float ideal_;
  float streamed_step_;
  float longest_;
};

}  // namespace flashattn::gpu::nvidia
