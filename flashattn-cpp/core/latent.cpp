#include "core/latent.h"

#include <cinttypes>

#include "common/error.h"

namespace flashattn {
namespace {

struct NamedOption {
  uint64_t bit;
  const char* name;
};

constexpr NamedOption kPositionalOptions[] = {{FLASHATTN_CAUSAL, "causal"},
                                              {FLASHATTN_DIAGONAL, "diagonal"},
                                              {FLASHATTN_WINDOW_LEFT, "window_left"},
                                              {FLASHATTN_WINDOW_RIGHT, "window_right"},
                                              {FLASHATTN_CHUNK, "chunk"},
                                              {FLASHATTN_DROPOUT, "dropout"}};

void refuse_eight_bit_queries(const Tensor& q, const char* feature) {
  q.require_present();
  FA_REQUIRE(is_floating(q.type()), "q has type %s; expected fp16, bf16 or fp32 with %s",
             name_of(q.type()), feature);
}

void read_rotary_queries(const AttentionInputs& in, Device device, Attention& a) {
  const Tensor& rest = in.q_rotary;
  rest.require_on(device);
  rest.require_type(in.q.type(), ", the type of q");
  rest.require_rank(in.q.rank(), "that of q");
  FA_REQUIRE(in.q.size(-1) == a.value_size,
             "q has shape %s; expected v_from_k's %d channels, as q_rotary has the rest",
             in.q.shape_text().c_str(), a.value_size);
  FA_REQUIRE(a.value_size < a.head_size,
             "q_rotary is set, but v_from_k is %d; expected it below k's head size, %d",
             a.value_size, a.head_size);
  rest.require_shape(in.q.rank(), shape_ending_in(in.q, a.head_size - a.value_size).data(),
                     "as q but with k's channels from v_from_k on");
  a.q_rotary = rest.rows(!in.cu_q);
}

}  // namespace

void check_latent_tensors(const AttentionInputs& in, const Options& options) {
  if (in.indices) refuse_eight_bit_queries(in.q, "indices");
  const Tensor& k = in.cache.k.stored;
  if (!options.has(FLASHATTN_V_FROM_K)) {
    FA_REQUIRE(!in.q_rotary, "q_rotary is set, but v_from_k is not; expected it only with that");
    FA_REQUIRE(k.type() != Type::kMla656,
               "k has type mla656, but v_from_k is not set; expected a v_from_k of %d",
               kLatentChannels);
    return;
  }
  refuse_eight_bit_queries(in.q, "v_from_k");
  for (const Tensor* t : {&in.cache.v.stored, &in.cache.v.scale, &in.cache.v.zero}) {
    FA_REQUIRE(!*t, "%s and v_from_k are both set; expected one of them at most", t->name());
  }
}

void read_latent(const AttentionInputs& in, int64_t v_from_k, Device device, Attention& a) {
  FA_REQUIRE(1 <= v_from_k && v_from_k <= a.head_size,
             "v_from_k is %" PRId64 "; expected 1 to k's head size, %d", v_from_k, a.head_size);
  FA_REQUIRE(a.k.type != Type::kMla656 || v_from_k == kLatentChannels,
             "v_from_k is %" PRId64 "; expected %d, as k has type mla656", v_from_k,
             kLatentChannels);
  a.values_from_keys = true;
  a.v = a.k;
  a.v_quantisation = a.k_quantisation;
  a.value_size = static_cast<int>(v_from_k);
  if (in.q_rotary) read_rotary_queries(in, device, a);
}

void read_indices(const AttentionInputs& in, const Options& options, Device device, Attention& a) {
  const Tensor& t = in.indices;
  if (!t) return;
  for (const NamedOption& option : kPositionalOptions) {
    refuse_with_indices(options.has(option.bit), option.name);
  }
  for (const Tensor* other :
       {&in.alibi, &in.bias, &in.mask, &in.ranges, &in.block_mask, &in.block_lists}) {
    refuse_with_indices(static_cast<bool>(*other), other->name());
  }
  t.require_on(device);
  t.require_type(Type::kInt32);
  const int rank = in.q.rank() - 1;
  t.require_rank(rank, in.cu_q ? "[tokens, entries], as q is ragged" : "[batch, queries, entries]");
  const int size = bounded(t, -1, "number of entries", 0, kMaxTokens);
  auto shape = shape_ending_in(in.q, 0);
  shape[rank - 1] = size;
  t.require_shape(rank, shape.data(), "a list for each query");
  a.indices = {
      true, size, {t.data(), t.type(), in.cu_q ? 0 : t.stride(0), t.stride(-2), 0, t.stride(-1)}};
}

void refuse_with_indices(bool is_set, const char* name) {
  FA_REQUIRE(!is_set,
             "%s and indices are both set; expected nothing that depends on a key's position with "
             "indices",
             name);
}

}  // namespace flashattn
