// The online softmax of a panel. Each lane is a row of its own, so nothing crosses lanes.
#pragma once

#include <cfloat>

#include "cpu/kernel/product.h"
#include "cpu/kernel/scores.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Lanes lowest_lanes() {
  Lanes lanes;
  for (Floats& vector : lanes.vector) vector = broadcast(-kInfinity);
  return lanes;
}

template <int kVectors>
FA_INLINE Lanes largest_of(const Lanes* scores, int keys) {
  Lanes largest = lowest_lanes();
  for (int key = 0; key < keys; ++key) {
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      largest.vector[v] = maximum(largest.vector[v], scores[key].vector[v]);
    }
  }
  return largest;
}

// What turns a difference of scores into a power of two. It is neither 0 nor infinity, which would
// turn a hidden score or the maximum into NaN.
FA_INLINE float exponent_slope(float scale) { return clamped(scale * kLog2E, FLT_MIN, FLT_MAX); }

// Scores come unscaled. The scale applies to their distance from the maximum, which cannot overflow
// upwards however large the scale is.
class Softmax {
 public:
  // What a row has found so far.
  struct State {
    float max;
    float sum;

    FA_INLINE RowTotals totals(float scale) const {
      if (sum == 0) return {};
      return {max * scale + __builtin_logf(sum), max * scale, sum};
    }
  };

  // The factors by which the weights of two sets of keys shrink when they are joined.
  struct Decays {
    Floats own;
    Floats other;
  };

  // `scale` is not negative.
  FA_INLINE void reset(float scale) {
    max_ = lowest_lanes();
    sum_ = {};
    scale_ = scale;
  }

  FA_INLINE State state(int row) const {
    return {max_.vector[row / kLanes][row % kLanes], sum_.vector[row / kLanes][row % kLanes]};
  }

  FA_INLINE void restore(int row, State state) {
    max_.vector[row / kLanes][row % kLanes] = state.max;
    sum_.vector[row / kLanes][row % kLanes] = state.sum;
  }

  // These three keep the state of all rows in kSavedRowFloats entries.

  FA_INLINE void save(Lanes* to) const {
    to[0] = max_;
    to[1] = sum_;
  }

  FA_INLINE void resume(const Lanes* saved) {
    max_ = saved[0];
    sum_ = saved[1];
  }

  // Takes in what one vector of rows has found among other keys.
  FA_INLINE Decays absorb(const Lanes* saved, int v) {
    const Floats max = maximum(max_.vector[v], saved[0].vector[v]);
    const Floats reference = max == -kInfinity ? Floats{} : max;
    const float slope = exponent_slope(scale_);
    Floats shrink[] = {(max_.vector[v] - reference) * slope,
                       (saved[0].vector[v] - reference) * slope};
    powers_of_two(shrink);
    sum_.vector[v] = multiply_add(sum_.vector[v], shrink[0], saved[1].vector[v] * shrink[1]);
    max_.vector[v] = max;
    return {shrink[0], shrink[1]};
  }

  // Takes in a tile's scores, whose maxima are `largest`, and replaces them by their weights in
  // the form of Operands. Returns the factor by which the weights of earlier tiles have shrunk.
  template <class Operands, int kVectors>
  FA_INLINE Lanes advance(Lanes* scores, int keys, const Lanes& largest) {
    const float slope = exponent_slope(scale_);
    Lanes decay{};
    // The last step is filled up with hidden keys.
    for (int key = keys; key % kSoftmaxStep != 0; ++key) scores[key] = lowest_lanes();
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats max = maximum(max_.vector[v], largest.vector[v]);
      const Floats reference = max == -kInfinity ? Floats{} : max;
      Floats shrink[] = {(max_.vector[v] - reference) * slope};
      powers_of_two(shrink);
      const Floats sum = weigh<Operands>(scores, keys, v, reference, slope);
      decay.vector[v] = shrink[0];
      sum_.vector[v] = multiply_add(sum_.vector[v], shrink[0], sum);
      max_.vector[v] = max;
    }
    return decay;
  }

  // Turns one vector of weighted sums into means; 0 for a row that has seen nothing.
  FA_INLINE void normalise(Lanes* outputs, int channels, int v) const {
    const Integers empty = sum_.vector[v] == 0;
    const Floats factor = 1 / sum_.vector[v];
    for (int c = 0; c < channels; ++c) {
      outputs[c].vector[v] = empty ? Floats{} : outputs[c].vector[v] * factor;
    }
  }

  FA_INLINE RowTotals totals(int row) const { return state(row).totals(scale_); }

 private:
  static_assert(kSoftmaxStep == 4 && kTileKeys % kSoftmaxStep == 0);

  // Replaces one vector of each key's scores by weights, and returns their sum before any rounding.
  template <class Operands>
  static FA_INLINE Floats weigh(Lanes* scores, int keys, int v, Floats reference, float slope) {
    Floats sum{};
    Lanes* packed = scores;
    for (int key = 0; key < keys; key += kSoftmaxStep) {
      Floats weights[kSoftmaxStep];
      FA_UNROLL
      for (int i = 0; i < kSoftmaxStep; ++i) {
        weights[i] = (scores[key + i].vector[v] - reference) * slope;
      }
      powers_of_two(weights);
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      FA_UNROLL
      for (int i = 0; i < kSoftmaxStep; i += Operands::kPerWord) {
        (packed++)->vector[v] = Operands::pack_weights(weights + i);
      }
    }
    return sum;
  }

  Lanes max_;
  Lanes sum_;
  float scale_;
};

// How a row's scores become probabilities: as e^((score - reference) * scale + offset).
struct Normaliser {
  float reference;
  float offset;
  float sink_share;  // the sink's own probability
};

// The softmax of a panel whose normalisers are known. Rows have probabilities of 0 until they are
// set.
class KnownSoftmax {
 public:
  // `scale` is not negative.
  FA_INLINE void reset(float scale) {
    reference_ = {};
    offset_ = lowest_lanes();
    scale_ = greater(scale, FLT_MIN);  // 0 would turn a hidden score into NaN
  }

  FA_INLINE void set(int row, const Normaliser& normaliser) {
    reference_.vector[row / kLanes][row % kLanes] = normaliser.reference;
    offset_.vector[row / kLanes][row % kLanes] = normaliser.offset;
  }

  // Replaces scores by probabilities, in whole steps. Rounding can put a large score far above its
  // lse, so they are held to 1.
  FA_INLINE void apply(Lanes* scores, int keys) const {
    const Floats scale = broadcast(scale_);
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats reference = reference_.vector[v];
      const Floats offset = offset_.vector[v];
      for (int key = 0; key < keys; key += kSoftmaxStep) {
        Floats x[kSoftmaxStep];
        FA_UNROLL
        for (int i = 0; i < kSoftmaxStep; ++i) {
          const Floats score = scores[key + i].vector[v] - reference;
          x[i] = minimum(Floats{}, multiply_add(score, scale, offset)) * kLog2E;
        }
        powers_of_two(x);
        FA_UNROLL
        for (int i = 0; i < kSoftmaxStep; ++i) scores[key + i].vector[v] = x[i];
      }
    }
  }

 private:
  Lanes reference_;
  Lanes offset_;
  float scale_;
};

}  // namespace flashattn::cpu::FA_TARGET
