#include "core/eight_bit.h"

#include <cinttypes>

namespace flashattn {
namespace {

constexpr int kBlockStep = 64;

// What a tensor of scales belongs to.
struct Scaled {
  const Tensor& codes;
  int heads;
  int channels;  // 1 if they share a scale
  int tokens;    // of each sequence; 0 if lengths are on the device
};

// `most_tokens` is null if a sequence has just one block.
BlockScales read_scales(const Tensor& t, const Scaled& of, int batch, int block, Device device,
                        int* most_tokens) {
  if (!t) return {{}, kMaxTokens + 1};
  t.require_on(device);
  t.require_type(Type::kFp32);
  const bool has_batch = !(of.codes.rank() == 3 && t.rank() == 3 && t.size(0) == 1);
  if (has_batch) t.require_rank(4, "[batch, blocks, heads, channels], in 8-bit attention");
  const bool has_blocks = most_tokens != nullptr && t.size(-3) != 1;
  const int64_t full[] = {batch, has_blocks ? t.size(-3) : 1, of.heads, of.channels};
  for (int axis = -t.rank(); axis < 0; ++axis) {
    if (t.size(axis) == 1 || t.size(axis) == full[4 + axis]) continue;
    t.require_shape(4, full, "or 1 on any of these axes, in 8-bit attention");
  }
  if (!has_blocks) return {t.rows(has_batch), kMaxTokens + 1};

  FA_REQUIRE(block != 0, "%s has shape %s, but scale_block is not set; expected 1 block without it",
             t.name(), t.shape_text().c_str());
  require_blocks(t, block, of.tokens);
  const int64_t covered = lesser<int64_t>(t.size(1), kMaxTokens) * block;
  *most_tokens = static_cast<int>(lesser<int64_t>(*most_tokens, covered));
  return {t.rows(true), block};
}

}  // namespace

void require_eight_bits(const Tensor& t, const char* why) {
  t.require_present();
  FA_REQUIRE(t.type() == Type::kInt8 || t.type() == Type::kE4m3 || t.type() == Type::kE5m2,
             "%s has type %s; expected int8, e4m3 or e5m2%s", t.name(), name_of(t.type()), why);
}

int read_scale_block(const Options& options, int64_t tokens) {
  if (!options.has(FLASHATTN_SCALE_BLOCK)) return 0;
  FA_REQUIRE(0 < tokens && tokens <= kMaxTokens && tokens % kBlockStep == 0,
             "scale_block is %" PRId64 "; expected a multiple of %d, from %d to %d", tokens,
             kBlockStep, kBlockStep, kMaxTokens);
  return static_cast<int>(tokens);
}

void require_blocks(const Tensor& scales, int block, int tokens) {
  FA_REQUIRE(scales.size(1) >= ceil_div(tokens, block),
             "%s has shape %s; expected at least %d blocks, for %d tokens and a scale_block of %d",
             scales.name(), scales.shape_text().c_str(), ceil_div(tokens, block), tokens, block);
}

void check_eight_bit_types(const AttentionInputs& in) {
  require_eight_bits(in.q, ", or fp16, bf16 or fp32");
  const Tensor& k = in.cache.k.stored;
  if (in.q.type() == Type::kInt8) {
    k.require_type(Type::kInt8, ", as q is");
  } else {
    k.require_present();
    FA_REQUIRE(k.type() == Type::kE4m3 || k.type() == Type::kE5m2,
               "k has type %s; expected e4m3 or e5m2, as q is %s", name_of(k.type()),
               name_of(in.q.type()));
  }
  require_eight_bits(in.cache.v.stored, ", as q has 8 bits");
  for (const Tensor* zero : {&in.cache.k.zero, &in.cache.v.zero}) {
    FA_REQUIRE(!*zero, "%s is set; expected no zero points, as q has 8 bits", zero->name());
  }
}

void read_block_scales(const AttentionInputs& in, int block, Device device, Attention& a) {
  const CacheTensors& cache = in.cache;
  const Scaled q{in.q, a.q_heads, 1, in.cu_q || in.q_len ? 0 : a.q_tokens};
  const Scaled k{cache.k.stored, a.k_heads, 1, cache.cu_k || cache.k_len ? 0 : a.k_tokens};
  const Scaled v{cache.v.stored, a.k_heads, a.value_size, 0};
  a.q_scales = read_scales(in.q_scale, q, a.batch, block, device, &a.most_queries);
  a.k_scales = read_scales(cache.k.scale, k, a.batch, block, device, &a.most_keys);
  a.v_scales = read_scales(cache.v.scale, v, a.batch, block, device, nullptr);
}

}  // namespace flashattn
