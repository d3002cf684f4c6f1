// The epilogue of a row in every kernel: its sink, lse and statistics (row_max and row_sum).
#pragma once

#include "common/attention.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {

// Writes those of lse, row_max and row_sum that the call asks for. Statistics need the true
// maximum, so no lazy rescaling.
template <bool kMayHaveStatistics, bool kExact>
FA_DEVICE void store_state(bool wanted, const Attention& a, int b, int token, int head,
                           const SoftmaxState& state) {
  store_if(wanted && a.lse.data != nullptr, a.lse.row<float>(b, token, head),
           kExact ? state.lse({}) : fmaf(fast_log2(state.row_sum), kLn2, state.row_max));
  if (!kMayHaveStatistics || a.row_max.data == nullptr) return;
  store_if(wanted, a.row_max.row<float>(b, token, head), state.row_max);
  store_if(wanted, a.row_sum.row<float>(b, token, head), state.row_sum);
}

// The state of a row that has seen only its head's attention sink. The exact kernels start from it.
FA_DEVICE SoftmaxState sink_state(const Attention& a, int head) {
  const float sink = a.sinks ? a.sinks[head] : -kInfinity;
  return {sink, sink != -kInfinity ? 1.0F : 0.0F};
}

// A row's state with the sink merged in last, which keeps it out of the tuned kernels' loops.
struct RowEpilogue {
  SoftmaxState state;
  float key_weight = 1;  // the probability left to the keys, which scales the output

  FA_DEVICE RowEpilogue(const Attention& a, int head, SoftmaxState keys) : state(keys) {
    if (!a.sinks) return;
    const float sink = a.sinks[head];
    state.row_max = fmaxf(keys.row_max, sink);
    // In one exponent: row_sum may be large enough to matter where the rescale factor underflows.
    const float of_keys =
        fast_exp2(fmaf(keys.row_max - subtrahend(state.row_max), kLog2E, fast_log2(keys.row_sum)));
    state.row_sum =
        of_keys + (sink == kInfinity ? 1.0F : weight_of<Units::kNatural>(sink, state.row_max));
    key_weight = state.row_sum == 0 ? 0.0F : fast_divide(of_keys, state.row_sum);
  }

  template <bool kMayHaveStatistics = true>
  FA_DEVICE void store(bool wanted, const Attention& a, int b, int token, int head) const {
    store_state<kMayHaveStatistics, false>(wanted, a, b, token, head, state);
  }
};

}  // namespace flashattn::gpu
