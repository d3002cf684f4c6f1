// The units of scores, the softcap, and a row's epilogue: its sink, its lse and its statistics.
#pragma once

#include "common/attention.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// What a kernel counts scores in. Base 2 saves an instruction for each weight, but has not the
// range for a bias near the lowest float.
enum class Units { kBase2, kNatural };

// What a score in natural units is multiplied by.
template <Units kUnits>
inline constexpr float kUnitFactor = kUnits == Units::kBase2 ? kLog2E : 1.0F;

// The weight of a score, beside 1 for a score of `reference`. Were the product that made the score
// fused with the subtraction, a huge score would differ from its own rounded maximum.
template <Units kUnits>
FA_DEVICE float weight_of(float score, float reference) {
  const float exponent = unfused_sum(score, -subtrahend(reference));
  return fast_exp2(kUnits == Units::kBase2 ? exponent : exponent * kLog2E);
}

// What products are multiplied by on their way into tanh.
FA_DEVICE float softcap_argument(float factor, float softcap) {
  return fast_divide(0.25F * factor, 0.25F * softcap);  // its divisor has to be under 2^126
}

// A row's softmax so far. The two terms stay apart until lse is written, since a large reference
// would round the sum's logarithm away.
struct alignas(8) RowTotal {
  float reference;  // in natural units: the largest score, or one near it
  float sum;        // of e^(score - reference)

  FA_DEVICE static RowTotal empty() { return {-kInfinity, 0}; }

  template <Units kUnits>
  FA_DEVICE static RowTotal from(float reference, float sum) {
    return {kUnits == Units::kBase2 ? unfused_product(reference, kLn2) : reference, sum};
  }
};

// A row once its head's sink has joined the keys.
struct RowEpilogue {
  RowTotal total;
  float share = 1;  // of the weight that is left for the keys

  FA_DEVICE RowEpilogue(const Attention& a, int head, RowTotal keys) : total(keys) {
    if (!a.sinks) return;
    const float sink = a.sinks[head];
    total.reference = fmaxf(keys.reference, sink);
    // The sum may be so large that it counts although the reference's own weight underflows.
    const float of_keys =
        fast_exp2(fmaf(keys.reference - subtrahend(total.reference), kLog2E, fast_log2(keys.sum)));
    total.sum =
        of_keys + (sink == kInfinity ? 1.0F : weight_of<Units::kNatural>(sink, total.reference));
    share = total.sum == 0 ? 0.0F : fast_divide(of_keys, total.sum);
  }

  // Writes what the call wants of lse, row_max and row_sum. Statistics need a reference that is the
  // largest score.
  template <bool kMayHaveStatistics = true>
  FA_DEVICE void store(bool wanted, const Attention& a, int b, int token, int head) const {
    store_if(wanted && a.lse.data != nullptr, a.lse.row<float>(b, token, head),
             fmaf(fast_log2(total.sum), kLn2, total.reference));
    if (!kMayHaveStatistics || a.row_max.data == nullptr) return;
    store_if(wanted, a.row_max.row<float>(b, token, head), total.reference);
    store_if(wanted, a.row_sum.row<float>(b, token, head), total.sum);
  }
};

}  // namespace flashattn::gpu
