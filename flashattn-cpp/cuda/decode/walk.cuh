// The order in which a worker meets its keys. A step is named by its first key, counted from the
// sequence's first, and one at or past keys().end stands for the end.
#pragma once

#include "cuda/decode/loader.cuh"
#include "gpu/decode/steps.cuh"

namespace flashattn::cuda {

// All keys of a range.
template <class Config>
class StraightWalk {
 public:
  FA_DEVICE explicit StraightWalk(Range keys) : keys_(keys) {}

  FA_DEVICE Range keys() const { return keys_; }
  FA_DEVICE void start(Loader<Config>&) const {}
  FA_DEVICE void load(Loader<Config>& loader, int stage) const { loader.load(stage); }
  FA_DEVICE int first() const { return keys_.begin; }
  FA_DEVICE int after(int key, int /*stage*/) const { return key + Config::kStepKeys; }

 private:
  Range keys_;
};

// The keys that KeptSteps gives.
template <class Config>
class KeptWalk {
 public:
  FA_DEVICE KeptWalk(const Attention& a, const Split& split, const Segment& s, const TileRows& rows,
                     int estimate)
      : k_start_(s.sequence.k_start), steps_(a, split, s, rows, estimate) {}

  FA_DEVICE Range keys() const { return steps_.keys(); }

  FA_DEVICE void start(Loader<Config>& loader) const { loader.seek(tokens()); }

  FA_DEVICE void load(Loader<Config>& loader, int stage) {
    loader.copy(stage);
    if (lane_index() == stage) staged_ = steps_.key();
    steps_.advance();
    loader.seek(tokens());
  }

  FA_DEVICE int first() const { return shuffle(staged_, 0); }
  FA_DEVICE int after(int /*key*/, int stage) const { return shuffle(staged_, stage); }

 private:
  FA_DEVICE StepTokens tokens() const { return {k_start_ + steps_.key(), k_start_ + keys().begin}; }

  const int k_start_;
  KeptSteps<Config::kStepKeys> steps_;  // at the step to be loaded next
  int staged_ = 0;                      // in lane i, the step that stage i holds
};

}  // namespace flashattn::cuda
