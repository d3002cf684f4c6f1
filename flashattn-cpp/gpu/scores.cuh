// The softcap, the sink and the statistics, in the base-2 units that tuned kernels work in.
#pragma once

#include "common/attention.h"
#include "gpu/warp.cuh"

namespace flashattn::gpu {

// What products are multiplied by on their way into tanh.
FA_DEVICE float softcap_argument(float factor, float softcap) {
  return fast_divide(0.25F * factor, 0.25F * softcap);  // its divisor has to be under 2^126
}

// A row's softmax once its head's sink has joined.
struct WithSink {
  float lse;    // in natural units
  float share;  // what is left for the keys

  // `log2_sum` is that over the keys alone.
  FA_DEVICE WithSink(const Attention& a, int head, float log2_sum)
      : lse(log2_sum * kLn2), share(1) {
    if (!a.sinks) return;
    const float sink = a.sinks[head];
    const float top = fmaxf(lse, sink);
    const float keys = fast_exp(lse - subtrahend(top));
    const float sum = keys + fast_exp(sink - subtrahend(top));
    share = sum == 0 ? 0.0F : fast_divide(keys, sum);
    lse = top + fast_log(sum);
  }
};

// Writes row_max and row_sum if `wanted`, from the largest of a row's scores and the sum of
// 2^(score - that).
FA_DEVICE void store_statistics(bool wanted, const Attention& a, int b, int token, int head,
                                float largest, float sum) {
  const float sink = a.sinks ? a.sinks[head] : -kInfinity;
  const float keys = unfused_product(largest, kLn2);
  const float top = fmaxf(keys, sink);
  const float total = sum * fast_exp(keys - subtrahend(top)) + fast_exp(sink - subtrahend(top));
  store_if(wanted, static_cast<float*>(a.row_max.data) + a.row_max.offset(b, token, head), top);
  store_if(wanted, static_cast<float*>(a.row_sum.data) + a.row_sum.offset(b, token, head), total);
}

}  // namespace flashattn::gpu
