// A validated attention call, as back ends receive it.
#pragma once

#include "common/faults.h"
#include "common/numbers.h"

namespace flashattn {

inline constexpr int kMaxHeadSize = 576;
inline constexpr int kMaxHeads = 65536;
// Bounds the batch and each token axis, so that the sum of two such numbers fits an int.
inline constexpr int kMaxTokens = 1'000'000'000;
inline constexpr int64_t kMaxDiagonal = int64_t{1} << 40;
// A window this wide hides nothing, whatever the diagonal.
inline constexpr int64_t kUnbounded = 2 * kMaxDiagonal;

// A tensor indexed by (batch, token, head, channel). Strides count elements. An axis that is
// absent, as the batch of a ragged tensor is, or that has one element, has stride 0.
struct Rows {
  void* data;
  Type type;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t channel_stride;

  // Where the row's first channel is, in elements from `data`.
  FA_INLINE int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// An optional int32 vector in device memory.
struct Ints {
  const int32_t* data;
  int64_t stride;

  FA_INLINE explicit operator bool() const { return data != nullptr; }
  FA_INLINE int32_t operator[](int64_t i) const { return data[i * stride]; }
};

// Back ends get no call without a query row: batch, q_tokens and q_heads are positive.
struct Attention {
  Rows q, k, v, out;
  Rows lse;  // data is null if it is not wanted
  Ints cu_q, cu_k, k_len;
  int batch;
  int q_tokens;  // the extent of q's token axis: Sq, or all tokens if ragged
  int k_tokens;
  int q_heads;
  int k_heads;
  int head_size;
  int value_size;
  float scale;
  bool has_diagonal;
  int64_t diagonal;
  int64_t window_left;   // kUnbounded if not set
  int64_t window_right;  // 0 if causal
  Faults* faults;

  FA_INLINE int group() const { return q_heads / k_heads; }
  // Whether lengths have to be read from device memory.
  FA_INLINE bool has_lengths() const { return cu_q || cu_k || k_len; }
};

}  // namespace flashattn
