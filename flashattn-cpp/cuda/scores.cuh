// The options that change scores, and the sink, in the base-2 units that kernels work in.
#pragma once

#include "cuda/fragment.cuh"

namespace flashattn::cuda {

FA_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// ALiBi for one query.
struct Slope {
  float per_key;
  int64_t position;

  FA_DEVICE static Slope of(const Attention& a, const Sequence& s, int query, int head) {
    return {a.alibi ? a.alibi[head] * kLog2E : 0.0F, query + diagonal_of(a, s.q_len, s.k_len)};
  }

  // The fragment's first column is `first_key`.
  template <int kColumns>
  FA_DEVICE void apply(Fragment<kColumns>& scores, int r, int first_key) const {
    const auto ahead = static_cast<float>(position - (first_key + 2 * (lane_index() % 4)));
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      const float distance = fabsf(ahead - static_cast<float>(i / 2 * 8 + i % 2));
      scores.at(r, i) = fmaf(-per_key, distance, scores.at(r, i));
    }
  }
};

// Makes scores of row r's products, which `factor` scales to natural units.
template <int kColumns>
FA_DEVICE void scale_and_cap(Fragment<kColumns>& products, int r, float factor, float softcap) {
  const float inner =
      __fdividef(0.25F * factor, 0.25F * softcap);  // its divisor has to be under 2^126
#pragma unroll
  for (int i = 0; i < products.kPerRow; ++i) {
    products.at(r, i) = softcap * kLog2E * fast_tanh(products.at(r, i) * inner);
  }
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
    const float keys = __expf(lse - subtrahend(top));
    const float sum = keys + __expf(sink - subtrahend(top));
    share = sum == 0 ? 0.0F : __fdividef(keys, sum);
    lse = top + __logf(sum);
  }
};

}  // namespace flashattn::cuda
