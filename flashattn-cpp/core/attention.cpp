#include "core/attention.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>

#include "core/arguments.h"
#include "core/cache.h"

namespace flashattn {
namespace {

constexpr uint64_t kKnownOptions = FLASHATTN_CAUSAL | FLASHATTN_SCALE | FLASHATTN_DIAGONAL |
                                   FLASHATTN_WINDOW_LEFT | FLASHATTN_WINDOW_RIGHT |
                                   FLASHATTN_SOFTCAP | FLASHATTN_BATCH_INVARIANT;

struct Inputs {
  explicit Inputs(const flashattn_attention_args& args)
      : q("q", args.q),
        cu_q("cu_q", args.cu_q),
        alibi("alibi", args.alibi),
        sinks("sinks", args.sinks),
        cache(args, args.cu_k) {}

  Tensor q, cu_q, alibi, sinks;
  CacheTensors cache;
};

void read_inputs(const Inputs& in, Device device, Attention& a) {
  in.q.require_floating();
  in.q.require_on(device);
  for (const Tensor* t : {&in.cache.k.stored, &in.cache.v.stored}) {
    t->require_present();
    if (!is_quantised(t->type()))
      t->require_type(in.q.type(), ", the type of q, or a quantised one");
  }
  a.batch = count_sequences(in.q, in.cu_q, device);
  a.q_tokens = bounded(in.q, -3, "number of tokens", 0, kMaxTokens);
  a.q_heads = bounded(in.q, -2, "number of heads", 1, kMaxHeads);
  a.head_size = bounded(in.q, -1, "head size", 1, kMaxHeadSize);

  const Cache cache = in.cache.read(device, a.batch, in.cu_q ? "cu_q" : "q");
  FA_REQUIRE(a.q_heads % cache.heads == 0, "q has %d heads; expected a multiple of k's %d heads",
             a.q_heads, cache.heads);
  in.cache.k.require_channels(a.head_size, "with q's head size");
  for (const Tensor* t : {&in.alibi, &in.sinks}) {
    check_vector(*t, device, Type::kFp32, a.q_heads, "a number for each head of q");
  }

  a.q = in.q.rows(!in.cu_q);
  a.cu_q = in.cu_q.vector<const int32_t>();
  a.alibi = in.alibi.vector<const float>();
  a.sinks = in.sinks.vector<const float>();
  a.k = cache.k.rows;
  a.v = cache.v.rows;
  a.k_quantisation = cache.k.quantisation;
  a.v_quantisation = cache.v.quantisation;
  a.cu_k = cache.cu_k;
  a.k_len = cache.k_len;
  a.pages = cache.pages;
  a.k_tokens = cache.tokens;
  a.k_heads = cache.heads;
  a.value_size = cache.v.channels;
}

void read_outputs(const flashattn_attention_args& args, const Inputs& in, Device device,
                  Attention& a) {
  const Tensor out("out", args.out);
  const Tensor lse("lse", args.lse);
  const auto check = [&](const Tensor& t, const Tensor& sibling) {
    t.require_on(device);
    t.require_writable({&in.q, &in.cu_q, &in.alibi, &in.sinks, &sibling});
    in.cache.require_apart_from(t);
  };
  if (out) {
    out.require_type(in.q.type(), ", the type of q");
    out.require_shape(in.q.rank(), shape_ending_in(in.q, a.value_size).data(),
                      "as q but with v's head size");
    check(out, lse);
    a.out = out.rows(!in.cu_q);
  } else {
    a.out = {nullptr, in.q.type(), 0, 0, 0, 1};
  }
  if (lse) {
    lse.require_type(Type::kFp32);
    lse.require_shape(in.q.rank() - 1, in.q.shape(), "as q without its last axis");
    check(lse, out);
    a.lse = lse.rows(!in.cu_q);
  }
}

int64_t read_window(const char* name, bool is_set, int64_t keys) {
  if (!is_set) return kUnbounded;
  FA_REQUIRE(keys >= 0, "%s is %" PRId64 "; expected 0 or more (for no limit, leave it unset)",
             name, keys);
  return lesser(keys, kUnbounded);
}

void read_options(const flashattn_attention_args& args, Attention& a) {
  const Options options("attention", args.options, kKnownOptions);

  // Kernels work with scale * log2(e), which has to be finite as well.
  const double scale = options.has(FLASHATTN_SCALE) ? args.scale : 1 / std::sqrt(a.head_size);
  FA_REQUIRE(std::abs(scale) <= FLT_MAX / 2, "scale is %g; expected a finite number within +-%g",
             scale, FLT_MAX / 2);
  a.scale = static_cast<float>(scale);

  if (options.has(FLASHATTN_SOFTCAP)) {
    FA_REQUIRE(FLT_MIN <= args.softcap && args.softcap <= FLT_MAX / 2,
               "softcap is %g; expected a positive, finite number, from %g to %g", args.softcap,
               FLT_MIN, FLT_MAX / 2);
    a.softcap = static_cast<float>(args.softcap);
  }
  a.batch_invariant = options.has(FLASHATTN_BATCH_INVARIANT);

  a.has_diagonal = options.has(FLASHATTN_DIAGONAL);
  a.diagonal = a.has_diagonal ? args.diagonal : 0;
  FA_REQUIRE(-kMaxDiagonal <= a.diagonal && a.diagonal <= kMaxDiagonal,
             "diagonal is %" PRId64 "; expected a number within +-2^40", a.diagonal);
  a.window_left = read_window("window_left", options.has(FLASHATTN_WINDOW_LEFT), args.window_left);
  a.window_right =
      read_window("window_right", options.has(FLASHATTN_WINDOW_RIGHT), args.window_right);
  if (options.has(FLASHATTN_CAUSAL)) a.window_right = 0;
}

Attention validate(const flashattn_stream& stream, const flashattn_attention_args& args) {
  const Inputs in(args);
  Attention a{};
  read_inputs(in, stream.device, a);
  read_outputs(args, in, stream.device, a);
  read_options(args, a);
  a.faults = stream.queue.faults;
  return a;
}

bool has_work(const Attention& a) { return a.batch > 0 && a.q_tokens > 0; }

}  // namespace

flashattn_plan plan_attention(flashattn_stream& stream, const flashattn_attention_args& args) {
  const Attention a = validate(stream, args);
  if (!has_work(a)) return {0, 0, "none, as there are no queries", ""};
  flashattn_plan plan{};
  stream.backend.plan_attention(stream.queue, a, plan);
  return plan;
}

void run_attention(flashattn_stream& stream, const flashattn_attention_args& args,
                   Workspace workspace) {
  const Attention a = validate(stream, args);
  FA_REQUIRE(args.out != nullptr, "out is missing");
  if (has_work(a)) stream.backend.attention(stream.queue, a, workspace);
}

}  // namespace flashattn
