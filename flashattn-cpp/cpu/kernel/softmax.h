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
FA_INLINE Lanes max_of(const Lanes* scores, int keys) {
  Lanes tile_max = lowest_lanes();
  int key = 0;
  // Four keys at a time shorten the chain of dependent maxima.
  for (; key + 4 <= keys; key += 4) {
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats low = maximum(scores[key].vector[v], scores[key + 1].vector[v]);
      const Floats high = maximum(scores[key + 2].vector[v], scores[key + 3].vector[v]);
      tile_max.vector[v] = maximum(tile_max.vector[v], maximum(low, high));
    }
  }
  for (; key < keys; ++key) {
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      tile_max.vector[v] = maximum(tile_max.vector[v], scores[key].vector[v]);
    }
  }
  return tile_max;
}

// scale * log2(e), clamped: 0 or infinity would turn a masked score, or the maximum, into NaN.
FA_INLINE float exponent_factor(float scale) { return clamped(scale * kLog2E, FLT_MIN, FLT_MAX); }

// Scores come unscaled. The scale multiplies score - row_max, which is never positive, so no scale
// overflows it upwards.
class Softmax {
 public:
  struct State {
    float row_max;
    float row_sum;

    FA_INLINE RowTotals totals(float scale) const {
      if (row_sum == 0) return {};
      return {row_max * scale + __builtin_logf(row_sum), row_max * scale, row_sum};
    }
  };

  // The factors for the two outputs that `merge` combines.
  struct Rescales {
    Floats own;
    Floats other;
  };

  // `scale` is not negative.
  FA_INLINE void reset(float scale) {
    row_max_ = lowest_lanes();
    row_sum_ = {};
    scale_ = scale;
  }

  FA_INLINE State state(int row) const {
    return {row_max_.vector[row / kLanes][row % kLanes],
            row_sum_.vector[row / kLanes][row % kLanes]};
  }

  FA_INLINE void restore(int row, State state) {
    row_max_.vector[row / kLanes][row % kLanes] = state.row_max;
    row_sum_.vector[row / kLanes][row % kLanes] = state.row_sum;
  }

  // These three work on kSavedRowFloats entries that hold the state of all rows.

  FA_INLINE void save(Lanes* to) const {
    to[0] = row_max_;
    to[1] = row_sum_;
  }

  FA_INLINE void resume(const Lanes* saved) {
    row_max_ = saved[0];
    row_sum_ = saved[1];
  }

  // Merges vector v with its state over other keys.
  FA_INLINE Rescales merge(const Lanes* saved, int v) {
    const Floats new_max = maximum(row_max_.vector[v], saved[0].vector[v]);
    const Floats safe_max = new_max == -kInfinity ? Floats{} : new_max;
    const float scale_log2 = exponent_factor(scale_);
    Floats factor[] = {(row_max_.vector[v] - safe_max) * scale_log2,
                       (saved[0].vector[v] - safe_max) * scale_log2};
    powers_of_two(factor);
    row_sum_.vector[v] =
        multiply_add(row_sum_.vector[v], factor[0], saved[1].vector[v] * factor[1]);
    row_max_.vector[v] = new_max;
    return {factor[0], factor[1]};
  }

  // Replaces a tile's scores by their weights, packed as Operands. Returns the factor that rescales
  // the outputs of earlier tiles.
  template <class Operands, int kVectors>
  FA_INLINE Lanes advance(Lanes* scores, int keys, const Lanes& tile_max) {
    const float scale_log2 = exponent_factor(scale_);
    Lanes rescale{};
    // Pads the last step with masked keys.
    for (int key = keys; key % kSoftmaxStep != 0; ++key) scores[key] = lowest_lanes();
    FA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats new_max = maximum(row_max_.vector[v], tile_max.vector[v]);
      const Floats safe_max = new_max == -kInfinity ? Floats{} : new_max;
      Floats factor[] = {(row_max_.vector[v] - safe_max) * scale_log2};
      powers_of_two(factor);
      const Floats sum = weigh<Operands>(scores, keys, v, safe_max, scale_log2);
      rescale.vector[v] = factor[0];
      row_sum_.vector[v] = multiply_add(row_sum_.vector[v], factor[0], sum);
      row_max_.vector[v] = new_max;
    }
    return rescale;
  }

  // Divides vector v of the outputs by row_sum; 0 for a row that saw no key.
  FA_INLINE void normalise(Lanes* outputs, int channels, int v) const {
    const Integers empty = row_sum_.vector[v] == 0;
    const Floats factor = 1 / row_sum_.vector[v];
    for (int c = 0; c < channels; ++c) {
      outputs[c].vector[v] = empty ? Floats{} : outputs[c].vector[v] * factor;
    }
  }

  FA_INLINE Floats lse(int v) const {
    const Floats lse = row_max_.vector[v] * scale_ + logarithm(row_sum_.vector[v]);
    return row_sum_.vector[v] == 0 ? broadcast(-kInfinity) : lse;
  }

  FA_INLINE RowTotals totals(int row) const { return state(row).totals(scale_); }

 private:
  static_assert(kSoftmaxStep == 4 && kTileKeys % kSoftmaxStep == 0);

  // Replaces one vector of each key's scores by weights, and returns their sum before any rounding.
  template <class Operands>
  static FA_INLINE Floats weigh(Lanes* scores, int keys, int v, Floats safe_max, float scale_log2) {
    Floats sum{};
    Lanes* packed = scores;
    for (int key = 0; key < keys; key += kSoftmaxStep) {
      Floats weights[kSoftmaxStep];
      FA_UNROLL
      for (int i = 0; i < kSoftmaxStep; ++i) {
        weights[i] = (scores[key + i].vector[v] - safe_max) * scale_log2;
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

  Lanes row_max_;
  Lanes row_sum_;
  float scale_;
};

// A row's probabilities are e^((score - shift) * scale + offset).
struct Normaliser {
  float shift;
  float offset;
  float sink_prob;
};

// A panel's softmax from known Normalisers. Rows that are not set have probabilities of 0.
class KnownSoftmax {
 public:
  // `scale` is not negative.
  FA_INLINE void reset(float scale) {
    shift_ = {};
    offset_ = lowest_lanes();
    scale_ = greater(scale, FLT_MIN);  // 0 would turn a hidden score into NaN
  }

  FA_INLINE void set(int row, const Normaliser& normaliser) {
    shift_.vector[row / kLanes][row % kLanes] = normaliser.shift;
    offset_.vector[row / kLanes][row % kLanes] = normaliser.offset;
  }

  // Replaces scores by probabilities, in whole steps. They are clamped to 1, since rounding can put
  // a large score far above its lse.
  FA_INLINE void apply(Lanes* scores, int keys) const {
    const Floats scale = broadcast(scale_);
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats shift = shift_.vector[v];
      const Floats offset = offset_.vector[v];
      for (int key = 0; key < keys; key += kSoftmaxStep) {
        Floats x[kSoftmaxStep];
        FA_UNROLL
        for (int i = 0; i < kSoftmaxStep; ++i) {
          const Floats score = scores[key + i].vector[v] - shift;
          x[i] = minimum(Floats{}, multiply_add(score, scale, offset)) * kLog2E;
        }
        powers_of_two(x);
        FA_UNROLL
        for (int i = 0; i < kSoftmaxStep; ++i) scores[key + i].vector[v] = x[i];
      }
    }
  }

 private:
  Lanes shift_;
  Lanes offset_;
  float scale_;
};

}  // namespace flashattn::cpu::FA_TARGET
