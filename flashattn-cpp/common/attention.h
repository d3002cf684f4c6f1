// A validated attention call, as back ends receive it.
#pragma once

#include "common/blocks.h"
#include "common/cache.h"
#include "common/dropout.h"
#include "common/faults.h"
#include "common/ranges.h"
#include "common/survey.h"
#include "flashattn.h"

namespace flashattn {

inline constexpr int kMaxHeadSize = FLASHATTN_MAX_HEAD_SIZE;
inline constexpr int kMaxHeads = FLASHATTN_MAX_HEADS;
// Bounds the batch and each token axis, so that the sum of two such numbers fits an int.
inline constexpr int kMaxTokens = FLASHATTN_MAX_COUNT;
inline constexpr int64_t kMaxDiagonal = int64_t{1} << 40;
// A window this wide hides nothing, whatever the diagonal.
inline constexpr int64_t kUnbounded = 2 * kMaxDiagonal;

enum class Precision : int32_t { kExact, kFp16, kInt8, kFp8, kBf16 };

// The scales of a tensor in 8-bit attention.
struct BlockScales {
  Rows factors;  // optional, fp32, indexed by (sequence, block, head, channel); only v's by channel
  Divisor block;  // the tokens that share one

  // `token` counts from its sequence's first.
  FA_INLINE float at(int b, int token, int head, int channel = 0) const {
    if (factors.data == nullptr) return 1;
    return static_cast<const float*>(
        factors.data)[factors.offset(b, token / block, head) + channel * factors.channel_stride];
  }

  // One token's scales, as a cache's Quantisation that ignores the slot.
  FA_INLINE Quantisation of(int b, int token) const {
    if (factors.data == nullptr) return {};
    float* const first = static_cast<float*>(factors.data) + factors.offset(b, token / block, 0);
    return {{first, Type::kFp32, 0, 0, factors.head_stride, factors.channel_stride}, {}};
  }
};

// The only keys that each query sees.
struct Indices {
  bool is_set;
  int size;      // of each query's list
  Rows entries;  // int32, indexed as q is, with one head and the entries as channels

  FA_INLINE explicit operator bool() const { return is_set; }

  FA_INLINE int at(int b, int token, int i) const {
    return entries.row<const int32_t>(b, token, 0)[i * entries.channel_stride];
  }
};

// Back ends get no call without a query row: batch, q_tokens and q_heads are positive.
struct Attention {
  Rows q, k, v, out;
  Rows lse;  // data is null if it is not wanted
  Ints cu_q, cu_k, q_len, k_len;
  Pages pages;
  Quantisation k_quantisation, v_quantisation;
  Floats alibi, sinks;
  int batch;
  int q_tokens;  // the extent of q's token axis: Sq, or all tokens if ragged
  int k_tokens;  // likewise for k; if it is paged, the keys that a row of the table has room for
  int q_heads;
  int k_heads;
  int head_size;
  int value_size;
  float scale;
  float softcap;  // 0 if not set
  bool batch_invariant;
  bool has_diagonal;
  int64_t diagonal;
  int64_t window_left;   // kUnbounded if not set
  int64_t window_right;  // 0 if causal
  uint32_t chunk;        // 0 if not set
  // The longest sequence that bias, mask, ranges, probs, blocks and block scales have room for;
  // kMaxTokens without them.
  int most_queries;
  int most_keys;
  Faults* faults;
  Dropout dropout;

  // The rest are optional. In the first three a token is a query and a channel is a key, both
  // counted from their sequence's first, and the batch axis is there even if q is ragged.
  Rows bias, mask;
  Rows probs;         // only with lse
  int probs_queries;  // its extents
  int probs_keys;
  Rows row_max, row_sum;  // both or neither

  Precision precision;  // other than exact only if q has a 16-bit type, or for bf16 fp32
  // With a quantised q, these replace k_quantisation and v_quantisation, and results have out's
  // type. k's block is a multiple of 64.
  BlockScales q_scales, k_scales, v_scales;
  // Set only by a back end that has centred the keys: what it has subtracted. fp32, indexed by
  // (sequence, 0, key head, channel).
  Rows key_means;

  KeptBlocks kept;

  // Latent attention: v and v_quantisation are k's, and the values its first value_size channels.
  bool values_from_keys;
  // Only with values_from_keys. If it is there, it has q's channels from value_size on.
  Rows q_rotary;
  // Not with a band, ALiBi, bias, mask, ranges, blocks, dropout, probs or an 8-bit q.
  Indices indices;

  // A tree of drafts, by (batch, token) as q is. Only if causal, and without a diagonal.
  Matrix<const int32_t> parents;
  // A hint that neighbouring sequences begin with the same pages. Only with pages, and not if
  // batch_invariant.
  bool shared_prefix;

  KeyRanges ranges;
  Survey survey;  // true only once a GPU's back end has filled it in

  FA_INLINE int group() const { return q_heads / k_heads; }
  // Whether lengths have to be read from device memory.
  FA_INLINE bool has_query_lengths() const { return cu_q || q_len; }
  FA_INLINE bool has_lengths() const { return has_query_lengths() || cu_k || k_len; }
  // The mean room of a sequence.
  FA_INLINE int mean_queries() const { return cu_q ? q_tokens / batch : q_tokens; }
  FA_INLINE int mean_keys() const { return cu_k ? k_tokens / batch : k_tokens; }
  // Whether sequences of up to `few` queries are worth launches of their own. Without a cache,
  // ragged sequences are prompts.
  FA_INLINE bool may_have_few_queries(int few) const {
    return cu_q ? static_cast<bool>(k_len) : q_len || q_tokens <= few;
  }
  // Whether the keys that a query sees depend on its position.
  FA_INLINE bool is_banded() const {
    return window_left < kUnbounded || window_right < kUnbounded || chunk != 0;
  }
  // Whether a tensor says which keys each query sees, or what is added to their scores.
  FA_INLINE bool has_tables() const {
    return bias.data != nullptr || mask.data != nullptr || ranges;
  }
  FA_INLINE bool tables_differ_by_sequence() const {
    return (bias.batch_stride | mask.batch_stride | ranges.begins.batch_stride) != 0;
  }
  FA_INLINE bool tables_differ_by_head() const {
    return (bias.head_stride | mask.head_stride | ranges.begins.head_stride) != 0;
  }
  FA_INLINE bool tables_differ_by_query() const {
    return (bias.token_stride | mask.token_stride | ranges.begins.token_stride) != 0;
  }
  // Whether a tuned GPU kernel walks a tile map.
  FA_INLINE bool has_tile_map() const { return kept || survey; }
  // Whether scores or probabilities are changed by more than the scale and the band.
  FA_INLINE bool is_featured() const {
    return softcap > 0 || alibi || has_tables() || dropout || kept;
  }
};

// Whether lse is too large for e^(score - lse) to have the accuracy of q's `type`. Weights then
// come from row_max and row_sum. An infinite lse (an empty row, or an infinite sink) is exact.
FA_INLINE bool is_coarse(Type type, float lse) {
  const float limit = type == Type::kFp32 ? 64.0F : 1024.0F;
  return is_finite(lse) && (lse > limit || lse < -limit);
}

// Whether scales or zero points differ among the tokens of one sequence.
FA_INLINE bool scaled_by_token(const Attention& a, const Rows& scales) {
  return scales.token_stride != 0 || (a.pages && scales.batch_stride != 0);
}

}  // namespace flashattn
