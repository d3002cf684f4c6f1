// How every kernel ends a row: its sink, its lse and its statistics.
#pragma once

#include "common/attention.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {

// A row once its head's sink has joined the keys.
struct RowEpilogue {
  SoftmaxState total;
  float key_weight = 1;  // the part of the whole that the sink leaves to the keys

  FA_DEVICE RowEpilogue(const Attention& a, int head, SoftmaxState keys) : total(keys) {
    if (!a.sinks) return;
    const float sink = a.sinks[head];
    total.row_max = fmaxf(keys.row_max, sink);
    // The sum may be so large that it counts although row_max's own weight underflows.
    const float of_keys =
        fast_exp2(fmaf(keys.row_max - subtrahend(total.row_max), kLog2E, fast_log2(keys.row_sum)));
    total.row_sum =
        of_keys + (sink == kInfinity ? 1.0F : weight_of<Units::kNatural>(sink, total.row_max));
    key_weight = total.row_sum == 0 ? 0.0F : fast_divide(of_keys, total.row_sum);
  }

  // Writes what the call wants of lse, row_max and row_sum. Statistics need a row_max that is the
  // largest score.
  template <bool kMayHaveStatistics = true>
  FA_DEVICE void store(bool wanted, const Attention& a, int b, int token, int head) const {
    store_if(wanted && a.lse.data != nullptr, a.lse.row<float>(b, token, head),
             fmaf(fast_log2(total.row_sum), kLn2, total.row_max));
    if (!kMayHaveStatistics || a.row_max.data == nullptr) return;
    store_if(wanted, a.row_max.row<float>(b, token, head), total.row_max);
    store_if(wanted, a.row_sum.row<float>(b, token, head), total.row_sum);
  }
};

}  // namespace flashattn::gpu
