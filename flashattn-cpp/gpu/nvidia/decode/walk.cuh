// The order of a segment's steps, which are identified as in gpu/kernels/decode/steps.cuh.
#pragma once

#include "gpu/kernels/decode/steps.cuh"
#include "gpu/nvidia/decode/loader.cuh"

namespace flashattn::gpu::nvidia {

// All keys of a range.
template <class Config>
class StraightWalk {
 public:
  FA_DEVICE StraightWalk(const Attention& /*a*/, const Split& split, const Segment& s,
                         const TileRows& /*rows*/, int /*estimate*/)
      : keys_(split.keys(s.sequence, s.tile, s.steps)), next_(s.sequence.k_start + keys_.begin) {}

  FA_DEVICE Range keys() const { return keys_; }
  FA_DEVICE StepTokens next_for(int /*stage*/) {
    const int first = next_;
    next_ += Config::kStepKeys;
    return {first, 0};
  }
  FA_DEVICE int first() const { return keys_.begin; }
  FA_DEVICE int after(int key, int /*stage*/) const { return key + Config::kStepKeys; }

 private:
  const Range keys_;
  int next_;  // the token at which the next step begins
};

// The keys that KeptSteps gives, without the steps in which no query sees any.
template <class Config>
class KeptWalk {
 public:
  FA_DEVICE KeptWalk(const Attention& a, const Split& split, const Segment& s, const TileRows& rows,
                     int estimate)
      : a_(a),
        k_start_(s.sequence.k_start),
        batch_(s.batch),
        first_head_(rows.first_head),
        steps_(a, split, s, rows, estimate) {}

  FA_DEVICE Range keys() const { return steps_.keys(); }

  FA_DEVICE StepTokens next_for(int stage) {
    const bool is_seen = !a_.survey || skip_unseen_steps();
    const int key = steps_.key();
    steps_.advance();
    staged_ = lane_index() == stage ? looked_up_ : staged_;
    looked_up_ = lane_index() == stage ? key : looked_up_;
    return {k_start_ + key, k_start_ + keys().begin, is_seen};
  }

  FA_DEVICE int first() const { return shuffle(staged_, 0); }
  FA_DEVICE int after(int /*key*/, int stage) const { return shuffle(staged_, stage); }

 private:
  // Returns whether the lane's key is seen, in the step at which it stops.
  FA_DEVICE bool skip_unseen_steps() {
#pragma unroll 1
    for (; steps_.key() < keys().end; steps_.advance()) {
      const int key = lesser(steps_.key() + lane_index() % Config::kStepKeys, keys().end - 1);
      const bool is_seen = a_.survey.is_seen(batch_, first_head_ / a_.survey.group, key);
      if (any_lane(is_seen)) return is_seen;
    }
    return false;
  }

  const Attention& a_;
  const int k_start_;
  const int batch_;
  const int first_head_;
  KeptSteps<Config::kStepKeys> steps_;  // at the step to be looked up next
  int looked_up_ = 0;                   // in lane i, the step that stage i takes next
  int staged_ = 0;                      // in lane i, the step that stage i holds
};

}  // namespace flashattn::gpu::nvidia
