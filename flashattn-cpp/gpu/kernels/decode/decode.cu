#include "gpu/kernels/decode/decode.h"
#include "gpu/kernels/row_offsets.h"

namespace flashattn::gpu {
namespace {

const char* rows_obstacle(const Attention& a, const Rows& rows, const Quantisation& quantisation,
                          int channels) {
  if (channels * bytes_of(rows.type) % (16 * channels_per_element(rows.type)) != 0) {
    return "has rows that are not a multiple of 16 bytes";
  }
  if (scaled_by_token(a, quantisation.zeros)) return "has a zero point for each token";
  if (scaled_by_token(a, quantisation.scales) && quantisation.scales.channel_stride != 0) {
    return "has scales that vary by both token and channel";
  }
  if (!row_offsets_fit(a, rows)) return "spans 64 GiB or more";
  return alignment_obstacle(rows);
}

// Each tile reads the keys again, so only a few tiles pay, unless each query has its own blocks.
int few_queries(const Attention& a) {
  return a.kept && a.kept.queries == 1 ? kDecodeRows : lesser(4 * tile_tokens(a), kDecodeRows);
}

}  // namespace

int tile_group(const Attention& a) {
  return a.kept ? lesser<int>(a.kept.heads, a.group()) : a.group();
}

int tile_tokens(const Attention& a) {
  int tokens = greater(kDecodeRows / tile_group(a), 1);
  while (a.kept && a.kept.queries % tokens != 0) --tokens;
  return tokens;
}

Obstacle cache_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (a.k.type != a.v.type) return {"k and v", "differ in type"};
  if (const char* why = rows_obstacle(a, a.k, a.k_quantisation, a.head_size)) return {"k", why};
  if (const char* why = rows_obstacle(a, a.v, a.v_quantisation, a.value_size)) return {"v", why};
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  return {"out", alignment_obstacle(a.out)};
}

bool may_have_few_queries(const Attention& a) { return a.may_have_few_queries(few_queries(a)); }

int most_decoded_queries(const Attention& a) {
  return a.q_tokens <= few_queries(a) ? kMaxTokens : few_queries(a);
}

}  // namespace flashattn::gpu
