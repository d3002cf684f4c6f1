// The operands and output accumulators of the general forward kernels.
#pragma once

#include "common/backend.h"
#include "gpu/kernels/general/panels.cuh"
#include "gpu/kernels/general/scoring.cuh"

namespace flashattn::gpu::general {

// Like Tokens, for a cache of any kind.
struct CachedTokens {
  const Rows& tensor;
  const Quantisation& quantisation;
  const Slot* slots;
  int count;
  int head;
  int channels;

  FA_DEVICE float read(int token, int channel) const {
    return load_cached(tensor, quantisation, slots[token], head, channel);
  }
};

// A channel of a query of any type, before its scale.
FA_DEVICE float load_query(const Attention& a, int b, int token, int head, int channel) {
  const QueryPart part(a, channel);
  return load_cached(part.tensor, {}, {b, token}, head, channel - part.channels.begin);
}

// The online softmax of a warp's rows.
template <int kSpans>
class RunningRows {
 public:
  FA_DEVICE void start(int r, const Attention& a, int head) { states_[r] = sink_state(a, head); }

  // Turns a lane's scores into weights, with the exact exponential.
  FA_DEVICE void weigh(int r, float (&x)[kLaneSpan]) {
    SoftmaxState& state = states_[r];
    float new_max = state.row_max;
    for (int c = 0; c < kLaneSpan; ++c) new_max = fmaxf(new_max, x[c]);
    new_max = max_across<kLanes>(new_max);
    float added = 0;
    for (int c = 0; c < kLaneSpan; ++c) added += x[c] = expf(x[c] - subtrahend(new_max));
    // Either may be infinite.
    const float factor = state.row_max == new_max ? 1.0F : expf(state.row_max - new_max);
    state = {new_max, state.row_sum * factor + sum_across<kLanes>(added)};
#pragma unroll
    for (ThreadTile& span : values_) {
      for (float& value : span[r]) value *= factor;
    }
  }

  template <class Values>
  FA_DEVICE void add(Panels& panels, const ThreadTile& weights, const Values& values) {
    panels.add_weighted(values_, weights, values);
  }

  // Writes row r, if `out` has it, and its statistics as those of the given query.
  FA_DEVICE void store(int r, const Tokens& out, const Attention& a, int b, int token,
                       int head) const {
    const float sum = states_[r].row_sum;
    const float factor = a.dropout.gain / sum;
    out.write(values_, r, [&](float x) { return sum == 0 ? 0.0F : x * factor; });
    store_state<true, true>(own_row(r) < out.count && own_column(0) == 0, a, b, token, head,
                            states_[r]);
  }

 private:
  SoftmaxState states_[kOwnRows];
  ThreadTile values_[kSpans] = {};
};

}  // namespace flashattn::gpu::general
