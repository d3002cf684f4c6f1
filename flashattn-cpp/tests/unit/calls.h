// Calls as the core hands them to a back end. Their addresses are aligned, but are not memory, so
// they can only be planned.
#pragma once

#include "common/features.h"

namespace flashattn::test {

template <class T = void>
T* somewhere() {
  alignas(256) static char place[1];
  return reinterpret_cast<T*>(place);
}

inline Rows packed_rows(Type type, int tokens, int heads, int channels) {
  const int64_t token = int64_t{heads} * channels;
  return {somewhere(), type, token * tokens, token, channels, 1};
}

// Two sequences of 4,096 keys, in 8 heads over `k_heads`.
inline Attention plain_call(int queries, int head_size = 128, Type type = Type::kBf16,
                            int k_heads = 2) {
  Attention a{};
  a.batch = 2;
  a.q_tokens = queries;
  a.k_tokens = 4096;
  a.q_heads = 8;
  a.k_heads = k_heads;
  a.head_size = a.value_size = head_size;
  a.q = a.out = packed_rows(type, queries, a.q_heads, head_size);
  a.k = a.v = packed_rows(type, a.k_tokens, k_heads, head_size);
  a.lse = packed_rows(Type::kFp32, queries, a.q_heads, 1);
  a.scale = 1;
  a.window_left = a.window_right = kUnbounded;
  a.most_queries = a.most_keys = kMaxTokens;
  a.dropout.gain = 1;
  return a;
}

inline Backward backward_of(const Attention& a) {
  Backward call{};
  call.a = a;
  call.d_out = call.dq = a.q;
  call.dk = call.dv = a.k;
  return call;
}

// Only an 8-bit kernel has learned this feature, and only with 8-bit keys.
inline Attention with_centred_keys(Attention a) {
  a.key_means = a.lse;
  return a;
}

}  // namespace flashattn::test
