// What the general forward kernels share: their operands, and the sums of a tile's rows.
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

// The softmax and the weighted values so far, of the rows that a warp owns.
template <int kSpans>
class RunningRows {
 public:
  FA_DEVICE void start(int r, const Attention& a, int head) {
    top_[r] = a.sinks ? a.sinks[head] : -kInfinity;
    sum_[r] = top_[r] != -kInfinity ? 1.0F : 0.0F;
  }

  // Turns a lane's scores into weights.
  FA_DEVICE void weigh(int r, float (&x)[kLaneSpan]) {
    float top = top_[r];
    for (int c = 0; c < kLaneSpan; ++c) top = fmaxf(top, x[c]);
    top = max_across<kLanes>(top);
    float added = 0;
    for (int c = 0; c < kLaneSpan; ++c) added += x[c] = expf(x[c] - subtrahend(top));
    const float factor = top_[r] == top ? 1.0F : expf(top_[r] - top);  // either may be infinite
    top_[r] = top;
    sum_[r] = sum_[r] * factor + sum_across<kLanes>(added);
#pragma unroll
    for (Share& span : values_) {
      for (float& value : span[r]) value *= factor;
    }
  }

  template <class Values>
  FA_DEVICE void add(Panels& panels, const Share& weights, const Values& values) {
    panels.add_weighted(values_, weights, values);
  }

  // Writes row r, if `out` has it, and its statistics as those of the given query.
  FA_DEVICE void store(int r, const Tokens& out, const Attention& a, int b, int token,
                       int head) const {
    const float sum = sum_[r];
    const float factor = a.dropout.gain / sum;
    out.write(values_, r, [&](float x) { return sum == 0 ? 0.0F : x * factor; });
    if (own_row(r) >= out.count || own_column(0) != 0) return;
    if (a.lse.data != nullptr) *a.lse.row<float>(b, token, head) = top_[r] + logf(sum);
    if (a.row_max.data == nullptr) return;
    *a.row_max.row<float>(b, token, head) = top_[r];
    *a.row_sum.row<float>(b, token, head) = sum;
  }

 private:
  float top_[kOwnRows];
  float sum_[kOwnRows];
  Share values_[kSpans] = {};
};

// For a call with indices.
void run_listed(const Queue& queue, const Attention& a);

}  // namespace flashattn::gpu::general
