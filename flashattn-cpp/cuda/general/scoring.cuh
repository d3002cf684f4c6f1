// The options for one query and one key at a time, in natural units and with exact functions.
#pragma once

#include "common/sequence.h"
#include "cuda/warp.cuh"

namespace flashattn::cuda::general {

struct Score {
  float value = -kInfinity;
  float slope = 0;  // its derivative by the product of q and k

  FA_DEVICE bool hidden() const { return value == -kInfinity; }

  // Where scores are huge, as under a bias of -1e9, lse's rounding may exceed any weight's range.
  FA_DEVICE float probability(float lse) const {
    if (lse == -kInfinity) return 0;
    const float exponent = value - lse;
    return expf(exponent > 0 ? 0.0F : exponent);
  }
};

// For one head of one sequence. Queries and keys count from its first.
class Scoring {
 public:
  FA_DEVICE Scoring(const Attention& a, const Sequence& sequence, int b, int head)
      : a_(a),
        batch_(b),
        head_(head),
        diagonal_(diagonal_of(a, sequence.q_len, sequence.k_len)),
        nonce_(a.dropout ? a.dropout.nonce(b, head) : Nonce{}) {}

  // The query and the key exist, and lie in the band.
  FA_DEVICE Score score(int query, int key, float product) const {
    const auto* mask = static_cast<const uint8_t*>(a_.mask.data);
    if (mask != nullptr && mask[index(a_.mask, query, key)] == 0) return {};
    Score x{product * a_.scale, a_.scale};
    if (a_.softcap > 0) {
      const float t = tanhf(x.value / a_.softcap);
      x = {a_.softcap * t, a_.scale * fmaf(-t, t, 1)};
    }
    if (a_.alibi) x.value -= a_.alibi[head_] * fabsf(static_cast<float>(diagonal_ + (query - key)));
    if (a_.bias.data != nullptr) {
      x.value += load_float(a_.bias.data, a_.bias.type, index(a_.bias, query, key));
    }
    return x;
  }

  FA_DEVICE bool drops(int query, int key) const {
    return a_.dropout && !a_.dropout.keeps(nonce_, query, key);
  }

  // In bias, mask or probs.
  FA_DEVICE int64_t index(const Rows& t, int query, int key) const {
    return t.offset(batch_, query, head_) + key * t.channel_stride;
  }

 private:
  const Attention& a_;
  const int batch_;
  const int head_;
  const int64_t diagonal_;
  const Nonce nonce_;
};

// A query's number in lse, row_max or row_sum.
FA_DEVICE float& row_value(const Rows& t, int b, int token, int head) {
  return static_cast<float*>(t.data)[t.offset(b, token, head)];
}

}  // namespace flashattn::cuda::general
