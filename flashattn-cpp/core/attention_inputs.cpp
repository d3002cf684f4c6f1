#include "core/attention_inputs.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>

#include "core/blocks.h"
#include "core/eight_bit.h"
#include "core/latent.h"
#include "core/prepared_mask.h"

namespace flashattn {
namespace {

constexpr uint64_t kKnownOptions =
    FLASHATTN_CAUSAL | FLASHATTN_SCALE | FLASHATTN_DIAGONAL | FLASHATTN_WINDOW_LEFT |
    FLASHATTN_WINDOW_RIGHT | FLASHATTN_SOFTCAP | FLASHATTN_BATCH_INVARIANT | FLASHATTN_CHUNK |
    FLASHATTN_DROPOUT | FLASHATTN_SCALE_BLOCK | FLASHATTN_PRECISION | FLASHATTN_BLOCKS |
    FLASHATTN_V_FROM_K | FLASHATTN_ALL_ROWS | FLASHATTN_SHARED_PREFIX;

void check_types(const AttentionInputs& in, const Options& options) {
  check_latent_tensors(in, options);
  in.q.require_present();
  if (!is_floating(in.q.type())) return check_eight_bit_types(in);
  FA_REQUIRE(!in.q_scale, "q_scale is set, but q has type %s; expected it only with an 8-bit q",
             name_of(in.q.type()));
  for (const Tensor* t : {&in.cache.k.stored, &in.cache.v.stored}) {
    if (t == &in.cache.v.stored && options.has(FLASHATTN_V_FROM_K)) continue;
    t->require_present();
    const bool is_fp32 = in.q.type() == Type::kFp32;
    if (is_quantised(t->type()) || (is_fp32 && is_floating(t->type()))) continue;
    t->require_type(in.q.type(), is_fp32 ? ", fp16, bf16 or a quantised one"
                                         : ", the type of q, or a quantised one");
  }
}

void read_tokens(const AttentionInputs& in, Device device, Attention& a) {
  in.q.require_on(device);
  a.batch = count_sequences(in.q, in.cu_q, device);
  FA_REQUIRE(!in.q_len || !in.cu_q, "q_len and cu_q are both set; expected one of them at most");
  check_vector(in.q_len, device, Type::kInt32, a.batch, "a length for each sequence");
  a.q_tokens = bounded(in.q, -3, "number of tokens", 0, kMaxTokens);
  a.q_heads = bounded(in.q, -2, "number of heads", 1, kMaxHeads);
  a.head_size = bounded(in.q, -1, "head size", 1, kMaxHeadSize);

  // The scales of 8-bit attention are not a cache's.
  const CacheTensors tensors = is_quantised(in.q.type()) ? in.cache.without_scales() : in.cache;
  const Cache cache = tensors.read(device, a.batch, in.cu_q ? "cu_q" : "q");
  FA_REQUIRE(a.q_heads % cache.heads == 0, "q has %d heads; expected a multiple of k's %d heads",
             a.q_heads, cache.heads);
  if (in.q_rotary) {
    a.head_size = cache.k.channels;
  } else {
    in.cache.k.require_channels(a.head_size, "with q's head size");
  }
  for (const Tensor* t : {&in.alibi, &in.sinks}) {
    check_vector(*t, device, Type::kFp32, a.q_heads, "a number for each head of q");
  }

  a.q = in.q.rows(!in.cu_q);
  a.cu_q = in.cu_q.vector<const int32_t>();
  a.q_len = in.q_len.vector<const int32_t>();
  a.alibi = in.alibi.vector<const float>();
  a.sinks = in.sinks.vector<const float>();
  assign_cache(cache, a);
}

void read_bias_and_mask(const AttentionInputs& in, Device device, Attention& a) {
  a.most_queries = a.most_keys = kMaxTokens;
  if (in.bias) {
    if (in.bias.type() != Type::kFp32) {
      in.bias.require_type(in.result_type(), is_quantised(in.q.type())
                                                 ? ", the type of out, or fp32"
                                                 : ", the type of q, or fp32");
    }
    a.bias = in.read_by_score(in.bias, true, device, a);
  }
  if (in.mask) {
    in.mask.require_type(Type::kBool);
    a.mask = in.read_by_score(in.mask, true, device, a);
  }
}

void read_ranges(const AttentionInputs& in, Device device, Attention& a) {
  const Tensor& t = in.ranges;
  if (!t) return;
  t.require_on(device);
  t.require_type(Type::kInt32);
  t.require_rank(5, "[batch, heads of q, queries, ranges, 2]");
  const int count = bounded(t, 3, "number of ranges", 1, kMaxRanges);
  int64_t shape[] = {a.batch, a.q_heads, in.cu_q || in.q_len ? t.size(2) : a.q_tokens, count, 2};
  for (int axis = 0; axis < 3; ++axis) {
    if (t.size(axis) == 1) shape[axis] = 1;
  }
  t.require_shape(5, shape,
                  "for batch, heads of q and queries, or 1 on any of these axes, and then each "
                  "range's begin and end");
  if (t.size(2) != 1) {
    a.most_queries = lesser(a.most_queries, bounded(t, 2, "number of queries", 0, kMaxTokens));
  }
  if (t.elements() == 0) return;
  a.ranges = {
      {t.data(), t.type(), t.stride(0), t.stride(2), t.stride(1), t.stride(3)}, t.stride(4), count};
}

void read_parents(const AttentionInputs& in, const Options& options, Device device, Attention& a) {
  if (!in.parents) return;
  refuse_with_indices(static_cast<bool>(in.indices), "parents");
  FA_REQUIRE(options.has(FLASHATTN_CAUSAL), "parents is set, but causal is not; expected both");
  FA_REQUIRE(!options.has(FLASHATTN_DIAGONAL),
             "parents and diagonal are both set; expected no diagonal, as a tree's tokens are the "
             "last keys");
  a.parents = read_token_numbers(in.parents, in.q, device, "one for each query");
}

int64_t read_window(const char* name, bool is_set, int64_t keys) {
  if (!is_set) return kUnbounded;
  FA_REQUIRE(keys >= 0, "%s is %" PRId64 "; expected 0 or more (for no limit, leave it unset)",
             name, keys);
  return lesser(keys, kUnbounded);
}

Dropout read_dropout(const flashattn_attention_args& args) {
  FA_REQUIRE(0 <= args.dropout && args.dropout < 1, "dropout is %g; expected 0 to under 1",
             args.dropout);
  return {args.seed, args.offset,
          static_cast<uint32_t>(lesser(std::round(args.dropout * 65536), 65535.0)),
          static_cast<float>(1 / (1 - args.dropout))};
}

void read_device_offset(const Tensor& t, const Options& options, Device device, Attention& a) {
  if (!t) return;
  FA_REQUIRE(options.has(FLASHATTN_DROPOUT),
             "device_offset is set, but dropout is not; expected both");
  check_vector(t, device, Type::kInt32, 1, "one number");
  a.dropout.device_offset = t.vector<const uint32_t>().data;
}

Precision read_precision(int64_t precision, Type q) {
  FA_REQUIRE(FLASHATTN_PRECISION_FP16 <= precision && precision <= FLASHATTN_PRECISION_BF16,
             "precision is %" PRId64 "; expected 1 (fp16), 2 (int8), 3 (fp8) or 4 (bf16)",
             precision);
  FA_REQUIRE(bytes_of(q) == 2 || (q == Type::kFp32 && precision == FLASHATTN_PRECISION_BF16),
             "precision is set, but q has type %s; expected it only with fp16 or bf16, or the "
             "precision bf16 with fp32",
             name_of(q));
  return static_cast<Precision>(precision);
}

// Whether k_len is the unpadded length of both q and k.
bool is_right_padded(const Attention& a) {
  return a.k_len && !a.has_query_lengths() && !a.pages && !a.parents && a.q_tokens == a.k_tokens;
}

void read_options(const flashattn_attention_args& args, const Options& options, Attention& a) {
  a.scale = checked_scale(options.has(FLASHATTN_SCALE) ? args.scale : 1 / std::sqrt(a.head_size));

  if (options.has(FLASHATTN_SOFTCAP)) {
    FA_REQUIRE(FLT_MIN <= args.softcap && args.softcap <= FLT_MAX / 2,
               "softcap is %g; expected a positive, finite number, from %g to %g", args.softcap,
               FLT_MIN, FLT_MAX / 2);
    a.softcap = static_cast<float>(args.softcap);
  }
  a.batch_invariant = options.has(FLASHATTN_BATCH_INVARIANT);
  a.shared_prefix = options.has(FLASHATTN_SHARED_PREFIX) && a.pages && !a.batch_invariant;

  a.has_diagonal = options.has(FLASHATTN_DIAGONAL) || is_right_padded(a);
  a.diagonal = options.has(FLASHATTN_DIAGONAL) ? checked_diagonal(args.diagonal) : 0;
  a.window_left = read_window("window_left", options.has(FLASHATTN_WINDOW_LEFT), args.window_left);
  a.window_right =
      read_window("window_right", options.has(FLASHATTN_WINDOW_RIGHT), args.window_right);
  if (options.has(FLASHATTN_CAUSAL)) a.window_right = 0;

  if (options.has(FLASHATTN_CHUNK)) {
    FA_REQUIRE(1 <= args.chunk && args.chunk <= INT32_MAX,
               "chunk is %" PRId64 "; expected 1 to 2^31 - 1", args.chunk);
    a.chunk = static_cast<uint32_t>(args.chunk);
  }
  a.dropout = options.has(FLASHATTN_DROPOUT) ? read_dropout(args) : Dropout{0, 0, 0, 1};
  if (options.has(FLASHATTN_PRECISION)) a.precision = read_precision(args.precision, a.q.type);
  if (a.values_from_keys || a.indices) a.precision = Precision::kExact;
}

}  // namespace

Attention AttentionInputs::read(const flashattn_stream& stream,
                                const flashattn_attention_args& args) const {
  Attention a{};
  const Options options("attention", args.options, kKnownOptions);
  check_types(*this, options);
  read_tokens(*this, stream.device, a);
  if (options.has(FLASHATTN_V_FROM_K)) read_latent(*this, args.v_from_k, stream.device, a);
  read_parents(*this, options, stream.device, a);
  read_indices(*this, options, stream.device, a);
  read_bias_and_mask(*this, stream.device, a);
  read_ranges(*this, stream.device, a);
  a.survey.queries = greater(lesser(a.q_tokens, a.most_queries), 1);
  a.survey.keys = greater(lesser(a.k_tokens, a.most_keys), 1);
  read_prepared_mask(prepared_mask, stream, a);
  read_options(args, options, a);
  read_device_offset(device_offset, options, stream.device, a);
  read_kept_blocks(*this, args, options, stream.device, a);
  const int block = read_scale_block(options, args.scale_block);
  if (is_quantised(q.type())) {
    read_block_scales(*this, block, stream.device, a);
  } else {
    FA_REQUIRE(block == 0,
               "scale_block is set, but q has type %s; expected it only with an 8-bit q",
               name_of(q.type()));
  }
  a.faults = stream.queue.faults;
  return a;
}

void AttentionInputs::refuse_forward_tensors(const char* operation) const {
  for (const Tensor* t : {&q_rotary, &indices, &parents}) {
    FA_REQUIRE(!*t, "%s is set; expected none for %s", t->name(), operation);
  }
  refuse_mla656(cache.k.stored, operation);
}

Type AttentionInputs::result_type() const {
  if (!is_quantised(q.type())) return q.type();
  if (!out_) return Type::kBf16;
  if (out_.type() != Type::kFp16) out_.require_type(Type::kBf16, " or fp16, as q has 8 bits");
  return out_.type();
}

const char* AttentionInputs::result_type_source() const {
  return is_quantised(q.type()) ? ", the type of out" : ", the type of q";
}

Rows AttentionInputs::read_like_out(const Tensor& t, Device device, const Attention& a) const {
  t.require_type(result_type(), result_type_source());
  t.require_shape(
      q.rank(), shape_ending_in(q, a.value_size).data(),
      a.values_from_keys ? "as q but with v_from_k channels" : "as q but with v's head size");
  t.require_on(device);
  return t.rows(!cu_q);
}

Rows AttentionInputs::read_like_lse(const Tensor& t, Device device) const {
  t.require_type(Type::kFp32);
  t.require_shape(q.rank() - 1, q.shape(), "as q without its last axis");
  t.require_on(device);
  return t.rows(!cu_q);
}

Rows AttentionInputs::read_by_score(const Tensor& t, bool broadcasts, Device device,
                                    Attention& a) const {
  t.require_on(device);
  t.require_rank(4, "[batch, heads of q, queries, keys]");
  // Kernels compare the lengths that are on the device with the extents.
  const int64_t full[] = {a.batch, a.q_heads, cu_q || q_len ? t.size(2) : a.q_tokens,
                          cache.has_lengths() ? t.size(3) : a.k_tokens};
  const auto is_broadcast = [&](int axis) { return broadcasts && t.size(axis) == 1; };
  for (int axis = 0; axis < 4; ++axis) {
    if (is_broadcast(axis) || t.size(axis) == full[axis]) continue;
    t.require_shape(4, full,
                    broadcasts
                        ? "for batch, heads of q, queries and keys, or 1 on any of these axes"
                        : "for batch, heads of q, queries and keys");
  }
  if (!is_broadcast(2)) {
    a.most_queries = lesser(a.most_queries, bounded(t, 2, "number of queries", 0, kMaxTokens));
  }
  if (!is_broadcast(3)) {
    a.most_keys = lesser(a.most_keys, bounded(t, 3, "number of keys", 0, kMaxTokens));
  }
  if (t.elements() == 0) return {};
  return {t.data(), t.type(), t.stride(0), t.stride(2), t.stride(1), t.stride(3)};
}

void AttentionInputs::require_writable(const Tensor& output,
                                       std::initializer_list<const Tensor*> others) const {
  output.require_writable({&q, &q_rotary, &q_scale, &cu_q, &q_len, &alibi, &sinks, &bias, &mask,
                           &ranges, &block_mask, &block_lists, &indices, &parents, &device_offset});
  output.require_apart_from(others);
  output.require_apart_from({&prepared_mask});
  cache.require_apart_from(output);
}

}  // namespace flashattn
