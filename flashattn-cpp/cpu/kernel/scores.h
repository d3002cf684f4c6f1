// What softcap and ALiBi do before the softmax, and sinks after it, for both attention kernels.
#pragma once

#include "cpu/kernel/convert.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Floats absolute(Floats x) { return cast<Floats>(cast<Words>(x) & 0x7FFFFFFFU); }

FA_INLINE bool adjusts_scores(const Attention& a) { return a.softcap != 0 || a.alibi; }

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

// Takes a row's lse and mean values over its keys. Gives the sink its share, and writes the lse.
inline void conclude_row(const Attention& a, int batch, int token, int head, float lse,
                         float* means) {
  if (a.sinks && lse == -kInfinity) {
    lse = a.sinks[head];
  } else if (a.sinks) {
    const float excess = a.sinks[head] - lse;
    const float share = 1 / (1 + __builtin_expf(excess));
    for (int c = 0; c < a.value_size; ++c) means[c] *= share;
    lse = greater(lse, a.sinks[head]) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(excess)));
  }
  if (a.lse.data != nullptr) *static_cast<float*>(row_of(a.lse, batch, token, head, 1).data) = lse;
}

}  // namespace flashattn::cpu::FA_TARGET
