// The score modifiers and the row epilogue, for all kernels.
#pragma once

#include "cpu/kernel/dequantise.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE bool adjusts_scores(const Attention& a) {
  return a.softcap != 0 || a.alibi || a.bias.data != nullptr;
}

// The scale that is left for the softmax to apply. Its sign is in the queries.
FA_INLINE float softmax_scale(const Attention& a) {
  return adjusts_scores(a) ? 1 : __builtin_fabsf(a.scale);
}

// Scale, softcap and ALiBi, for a call that adjusts_scores.
class ScoreRule {
 public:
  FA_INLINE explicit ScoreRule(const Attention& a)
      : scale_(__builtin_fabsf(a.scale)), cap_(a.softcap), inverse_cap_(cap_ != 0 ? 1 / cap_ : 0) {}

  FA_INLINE Floats apply(Floats product) const {
    const Floats score = product * scale_;
    return cap_ != 0 ? capped(score) : score;
  }

  // With ALiBi. `distance` is the query's position less the key's.
  FA_INLINE Floats apply(Floats product, Floats slope, Floats distance) const {
    return multiply_add(-slope, absolute(distance), apply(product));
  }

  // The softcap's derivative, 1 - tanh^2, in a form that avoids cancellation.
  FA_INLINE Floats cap_derivative(Floats product) const {
    Floats e[] = {absolute(product * scale_ * inverse_cap_) * (-2 * kLog2E)};
    powers_of_two(e);
    return 4 * e[0] / ((1 + e[0]) * (1 + e[0]));
  }

 private:
  // cap * tanh(score / cap). Near 0, where 1 - e^-2x would cancel, it uses a series.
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

// Reads the "terms" that are added to a row's scores: the bias or 0, and minus infinity where the
// mask or the ranges hide a key.
inline void read_terms(const Attention& a, int batch, int query, int head, Range keys, float* to) {
  const auto part_of = [&](const Rows& t) FA_INLINE_LAMBDA {
    return from_element(row_of(t, batch, query, head, keys.end), keys.begin);
  };
  if (a.bias.data != nullptr) {
    read_row(part_of(a.bias), to);
  } else {
    for (int i = 0; i < keys.size(); ++i) to[i] = 0;
  }
  if (a.ranges) {
    const RangeRow ranges = a.ranges.row(batch, head, query);
    bool is_shown[kTileKeys] = {};
    for (int i = 0; i < ranges.count; ++i) {
      const Range shown = overlap(ranges.at(i), keys);
      for (int key = shown.begin; key < shown.end; ++key) is_shown[key - keys.begin] = true;
    }
    for (int i = 0; i < keys.size(); ++i) to[i] = is_shown[i] ? to[i] : -kInfinity;
  }
  if (a.mask.data == nullptr) return;
  const Slice mask = part_of(a.mask);
  const auto* bytes = static_cast<const char*>(mask.data);
  const int whole = in_vectors(mask);
  for (int i = 0; i < whole; i += kLanes) {
    store(to + i,
          widen_bytes<false>(bytes + i) != 0 ? load<Floats>(to + i) : broadcast(-kInfinity));
  }
  for (int i = whole; i < mask.count; ++i) to[i] = bytes[i * mask.stride] != 0 ? to[i] : -kInfinity;
}

// The bits of the keys that a row's terms do not hide. Those past the tile's end mean nothing.
inline KeyBits read_shown(const Attention& a, int batch, int query, int head, Range tile) {
  alignas(64) float terms[kTileKeys];
  store(terms + ((tile.size() - 1) & -kLanes), Floats{});
  read_terms(a, batch, query, head, tile, terms);
  KeyBits shown = 0;
  for (int i = 0; i < tile.size(); i += kLanes) {
    shown |= KeyBits{bits_where(load<Floats>(terms + i) != -kInfinity)} << i;
  }
  return shown;
}

FA_INLINE Floats with_term(Floats score, Floats term) {
  return term == -kInfinity ? term : score + term;
}

// A row's softmax statistics. The defaults are for no keys.
struct RowTotals {
  float lse = -kInfinity;
  float row_max = -kInfinity;
  float row_sum = 0;  // of e^(score - row_max)
};

// The probability of a row's keys together, and of its sink.
struct SinkProbs {
  float keys;
  float sink;
};

// Uses row_max and row_sum, since a large lse rounds the sum away. Not inlined, so that every
// kernel rounds alike.
__attribute__((noinline)) inline SinkProbs add_sink(float sink, RowTotals& row) {
  if (sink == -kInfinity) return {1, 0};
  const float new_max = greater(row.row_max, sink);
  const auto weight_of = [new_max](float x) {
    return x == new_max ? 1 : __builtin_expf(x - new_max);
  };
  const float of_keys = row.row_sum * weight_of(row.row_max);
  const float of_sink = weight_of(sink);
  const float new_sum = of_keys + of_sink;
  row = {new_max + __builtin_logf(new_sum), new_max, new_sum};
  return {of_keys / new_sum, of_sink / new_sum};
}

FA_INLINE bool needs_finish(const Attention& a) {
  return a.sinks || a.dropout || a.lse.data != nullptr || a.row_max.data != nullptr;
}

// Applies the sink and dropout's gain to a row's normalised output, and writes lse and the
// statistics.
inline void finish_row(const Attention& a, int batch, int token, int head, RowTotals row,
                       float* means) {
  const float factor = a.dropout.gain * (a.sinks ? add_sink(a.sinks[head], row).keys : 1);
  if (factor != 1) {
    for (int c = 0; c < a.value_size; ++c) means[c] *= factor;
  }
  if (a.lse.data != nullptr) number_of(a.lse, batch, token, head) = row.lse;
  if (a.row_max.data != nullptr) {
    number_of(a.row_max, batch, token, head) = row.row_max;
    number_of(a.row_sum, batch, token, head) = row.row_sum;
  }
}

}  // namespace flashattn::cpu::FA_TARGET
