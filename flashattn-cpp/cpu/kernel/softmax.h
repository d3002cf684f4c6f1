// The online softmax of a panel. Each lane is a row of its own, so nothing crosses lanes.
#pragma once

#include <cfloat>

#include "cpu/kernel/product.h"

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

// Scores come unscaled. The scale applies to their distance from the maximum, which cannot overflow
// upwards however large the scale is.
class Softmax {
 public:
  // `scale` is not negative.
  FA_INLINE void reset(float scale) {
    max_ = lowest_lanes();
    sum_ = {};
    scale_ = scale;
  }

  // Takes in a tile's scores, whose maxima are `largest`, and replaces them by their weights in
  // the form of Operands. Returns the factor by which the weights of earlier tiles have shrunk.
  template <class Operands, int kVectors>
  FA_INLINE Lanes advance(Lanes* scores, int keys, const Lanes& largest) {
    // Neither 0 nor infinity, which would turn a hidden score or the maximum into NaN.
    const float slope = clamped(scale_ * kLog2E, FLT_MIN, FLT_MAX);
    Lanes decay{};
    Lanes reference{};
    Lanes sum{};
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats max = maximum(max_.vector[v], largest.vector[v]);
      reference.vector[v] = max == -kInfinity ? Floats{} : max;
      decay.vector[v] = power_of_two((max_.vector[v] - reference.vector[v]) * slope);
      max_.vector[v] = max;
    }
    for (int key = 0; key < keys; key += Operands::kPerWord) {
      FA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats weights[Operands::kPerWord] = {};
        FA_UNROLL
        for (int i = 0; i < Operands::kPerWord; ++i) {
          if (key + i == keys) break;
          weights[i] = power_of_two((scores[key + i].vector[v] - reference.vector[v]) * slope);
          sum.vector[v] += weights[i];
        }
        scores[key / Operands::kPerWord].vector[v] = Operands::pack_weights(weights);
      }
    }
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sum_.vector[v] = multiply_add(sum_.vector[v], decay.vector[v], sum.vector[v]);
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

  FA_INLINE float log_sum_exp(int row) const {
    const float sum = sum_.vector[row / kLanes][row % kLanes];
    if (sum == 0) return -kInfinity;
    return max_.vector[row / kLanes][row % kLanes] * scale_ + __builtin_logf(sum);
  }

 private:
  Lanes max_;
  Lanes sum_;
  float scale_;
};

}  // namespace flashattn::cpu::FA_TARGET
