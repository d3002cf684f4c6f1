// Merges split-KV partial results.
#pragma once

#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {

inline constexpr int kLanesLog2 = kLanes == 32 ? 5 : 6;
// A "team" is the lanes a multiple of a warp's width from each other, which read different parts of
// the same channels. A lane takes 16 bytes of a part, so a warp takes 64 at least.
inline constexpr int kLeastWidthLog2 = 2;

// Calls use(bits) for each shuffle_xor of a reduction over a team.
template <class Use>
FA_DEVICE void for_each_exchange(int width, const Use& use) {
#pragma unroll
  for (int bits = kLanes / 2; bits >= 1 << kLeastWidthLog2; bits /= 2) {
    if (bits >= width) use(bits);
  }
}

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

  // Adds the parts of the team's other lanes. The whole warp makes the call.
  FA_DEVICE void merge_team(int width) {
    float new_max = state.row_max;
    for_each_exchange(width,
                      [&](int bits) { new_max = fmaxf(new_max, shuffle_xor(new_max, bits)); });
    raise_to(new_max);
    for_each_exchange(width, [&](int bits) {
      for (float& x : out) x += shuffle_xor(x, bits);
      state.row_sum += shuffle_xor(state.row_sum, bits);
    });
  }
};

}  // namespace flashattn::gpu
