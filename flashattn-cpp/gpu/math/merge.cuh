// Merges split-KV partial results.
#pragma once

#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {

// Some output channels of a row, merged over the parts added so far. All states are in kUnits.
template <int kChannels, Units kUnits>
struct MergedRow {
  float out[kChannels] = {};  // not yet divided by row_sum
  SoftmaxState state = SoftmaxState::empty();

  FA_DEVICE void raise_to(float new_max) {
    const float factor = weight_of<kUnits>(state.row_max, new_max);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) out[c] *= factor;
    state.row_sum *= factor;
    state.row_max = new_max;
  }

  // output(n, c) is channel c of part n, normalised over that part's keys.
  template <int kParts, class Output>
  FA_DEVICE void add(const SoftmaxState (&parts)[kParts], const Output& output) {
    float new_max = state.row_max;
#pragma unroll
    for (int n = 0; n < kParts; ++n) new_max = fmaxf(new_max, parts[n].row_max);
    raise_to(new_max);
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const float weight = parts[n].row_sum * weight_of<kUnits>(parts[n].row_max, new_max);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) out[c] = fmaf(output(n, c), weight, out[c]);
      state.row_sum += weight;
    }
  }
};

}  // namespace flashattn::gpu
