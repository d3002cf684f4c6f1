// What the options do to scores before the softmax, and to rows after it, for all kernels.
#pragma once

#include "cpu/kernel/dequantise.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE bool adjusts_scores(const Attention& a) {
  return a.softcap != 0 || a.alibi || has_terms(a);
}

// What is left of the scale for the softmax to apply. Its sign is in the queries.
FA_INLINE float softmax_scale(const Attention& a) {
  return adjusts_scores(a) ? 1 : __builtin_fabsf(a.scale);
}

// Turns products into scores, if the call adjusts_scores.
class ScoreRule {
 public:
  FA_INLINE explicit ScoreRule(const Attention& a)
      : scale_(__builtin_fabsf(a.scale)), cap_(a.softcap), inverse_cap_(cap_ != 0 ? 1 / cap_ : 0) {}

  // `distance` is the query's position less the key's.
  FA_INLINE Floats apply(Floats product, Floats slope, Floats distance) const {
    const Floats score = product * scale_;
    return multiply_add(-slope, absolute(distance), cap_ != 0 ? capped(score) : score);
  }

  // The derivative of the softcap, which is set: 1 - tanh^2, in a form that keeps its digits.
  FA_INLINE Floats cap_derivative(Floats product) const {
    Floats e[] = {absolute(product * scale_ * inverse_cap_) * (-2 * kLog2E)};
    powers_of_two(e);
    return 4 * e[0] / ((1 + e[0]) * (1 + e[0]));
  }

 private:
  // cap * tanh(score / cap). Near 0, where 1 - e^-2x would lose its digits, a series serves.
  FA_INLINE Floats capped(Floats score) const {
    constexpr float kSeries[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    const Floats x = absolute(score * inverse_cap_);
    Floats ratio = broadcast(62.0F / 2835);
    FA_UNROLL
    for (const float term : kSeries) ratio = multiply_add(ratio, x * x, broadcast(term));
    Floats e[] = {x * (-2 * kLog2E)};
    powers_of_two(e);
    const Floats far = (1 - e[0]) / (1 + e[0]) * cap_;
    return x < 0.3F ? score * ratio : (score < 0 ? -far : far);
  }

  float scale_;
  float cap_;
  float inverse_cap_;
};

// A score's term is its bias, or 0; and minus infinity where the mask is false. This reads those of
// one row, if the call has_terms.
inline void read_terms(const Attention& a, int batch, int query, int head, Range keys, float* to) {
  const auto part_of = [&](const Rows& t) FA_INLINE_LAMBDA {
    return from_element(row_of(t, batch, query, head, keys.end), keys.begin);
  };
  if (a.bias.data != nullptr) {
    read_row(part_of(a.bias), to);
  } else {
    for (int i = 0; i < keys.size(); ++i) to[i] = 0;
  }
  if (a.mask.data == nullptr) return;
  const Strip mask = part_of(a.mask);
  const auto* bytes = static_cast<const char*>(mask.data);
  const int whole = in_vectors(mask);
  for (int i = 0; i < whole; i += kLanes) {
    store(to + i,
          widen_bytes<false>(bytes + i) != 0 ? load<Floats>(to + i) : broadcast(-kInfinity));
  }
  for (int i = whole; i < mask.count; ++i) to[i] = bytes[i * mask.stride] != 0 ? to[i] : -kInfinity;
}

FA_INLINE Floats with_term(Floats score, Floats term) {
  return term == -kInfinity ? term : score + term;
}

// What a row's softmax has found among its keys. The defaults are for none.
struct RowTotals {
  float lse = -kInfinity;
  float max = -kInfinity;
  float sum = 0;  // of e^(score - max)
};

// The parts of a row's weight that go to its keys and to its sink.
struct Shares {
  float keys;
  float sink;
};

// Goes by the maximum and the sum, since lse may be too large to hold the sum. Every kernel calls
// the same copy, and so rounds alike.
__attribute__((noinline)) inline Shares add_sink(float sink, RowTotals& row) {
  if (sink == -kInfinity) return {1, 0};
  const float max = greater(row.max, sink);
  const auto weight_of = [max](float x) { return x == max ? 1 : __builtin_expf(x - max); };
  const float of_keys = row.sum * weight_of(row.max);
  const float of_sink = weight_of(sink);
  const float sum = of_keys + of_sink;
  row = {max + __builtin_logf(sum), max, sum};
  return {of_keys / sum, of_sink / sum};
}

// Whether conclude_row has anything to do.
FA_INLINE bool concludes_rows(const Attention& a) {
  return a.sinks || a.dropout || a.lse.data != nullptr || a.row_max.data != nullptr;
}

// Takes a row's mean values over its keys. Gives the sink its share and what dropout has kept its
// gain, and writes lse and the statistics.
inline void conclude_row(const Attention& a, int batch, int token, int head, RowTotals row,
                         float* means) {
  const float factor = a.dropout.gain * (a.sinks ? add_sink(a.sinks[head], row).keys : 1);
  if (factor != 1) {
    for (int c = 0; c < a.value_size; ++c) means[c] *= factor;
  }
  if (a.lse.data != nullptr) number_of(a.lse, batch, token, head) = row.lse;
  if (a.row_max.data != nullptr) {
    number_of(a.row_max, batch, token, head) = row.max;
    number_of(a.row_sum, batch, token, head) = row.sum;
  }
}

}  // namespace flashattn::cpu::FA_TARGET
