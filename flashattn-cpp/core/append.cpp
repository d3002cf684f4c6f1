#include "core/append.h"

#include <cinttypes>

#include "core/arguments.h"
#include "core/cache.h"

namespace flashattn {
namespace {

constexpr uint64_t kRotaryOptions = FLASHATTN_ROTARY_INTERLEAVED | FLASHATTN_ROTARY_HALVES;
constexpr uint64_t kKnownOptions = kRotaryOptions | FLASHATTN_DYNAMIC_SCALES;

struct Tensors {
  explicit Tensors(const flashattn_append_args& args)
      : k_new("k_new", args.k_new),
        v_new("v_new", args.v_new),
        q("q", args.q),
        q_rotary("q_rotary", args.q_rotary),
        cu_q("cu_q", args.cu_q),
        cos("cos", args.cos),
        sin("sin", args.sin),
        positions("positions", args.positions),
        parents("parents", args.parents),
        new_k_len("new_k_len", args.new_k_len),
        cache(args, nullptr) {}

  // The queries, or their channels from rotary_start on.
  const Tensor& queries() const { return q_rotary ? q_rotary : q; }

  Tensor k_new, v_new, q, q_rotary, cu_q, cos, sin, positions, parents, new_k_len;
  CacheTensors cache;
};

void read_new_tokens(const Tensors& t, Device device, Append& a) {
  const Tensor& k = t.k_new;
  k.require_floating();
  k.require_on(device);
  a.batch = count_sequences(k, t.cu_q, device);
  a.cu_q = t.cu_q.vector<const int32_t>();
  a.tokens = bounded(k, -3, "number of tokens", 0, kMaxTokens);
  a.k_heads = bounded(k, -2, "number of heads", 1, kMaxHeads);
  a.k.channels = bounded(k, -1, "head size", 1, kMaxHeadSize);
  for (const Tensor* other : {&t.v_new, &t.q, &t.q_rotary}) {
    if (!*other) continue;
    other->require_on(device);
    other->require_type(k.type(), ", the type of k_new");
    other->require_rank(k.rank(), "that of k_new");
  }
  if (t.v_new) {
    a.v.channels = bounded(t.v_new, -1, "head size", 1, kMaxHeadSize);
    t.v_new.require_shape(k.rank(), shape_ending_in(k, a.v.channels).data(),
                          "as k_new but for the head size");
  }
  a.k.fresh = k.rows(!t.cu_q);
  a.v.fresh = t.v_new.rows(!t.cu_q);
}

// Call read_rotary first.
void read_queries(const Tensors& t, Append& a) {
  FA_REQUIRE(!t.q || !t.q_rotary, "q and q_rotary are both set; expected one of them at most");
  const Tensor& q = t.queries();
  if (!q) return;
  a.q_first_channel = t.q_rotary ? a.rotary.start : 0;
  auto shape = shape_ending_in(t.k_new, a.k.channels - a.q_first_channel);
  const int heads = bounded(q, -2, "number of heads", 1, kMaxHeads);
  shape[q.rank() - 2] = heads;
  q.require_shape(q.rank(), shape.data(),
                  t.q_rotary ? "as k_new from rotary_start on, but for the number of heads"
                             : "as k_new but for the number of heads");
  a.q_heads = t.cos ? heads : 0;
  a.q = q.rows(!t.cu_q);
}

void read_cache(const Tensors& t, Device device, Append& a) {
  t.cache.k_len.require_present();
  t.cache.k.stored.require_rank(4, "[batch or pages, tokens, heads, head size]");
  if (t.v_new || t.cache.v.stored) {
    FA_REQUIRE(t.v_new && t.cache.v.stored,
               "%s is missing; expected both of v and v_new, or neither", t.v_new ? "v" : "v_new");
  }
  const Cache cache = t.cache.read(device, a.batch, t.cu_q ? "cu_q" : "k_new");
  FA_REQUIRE(cache.heads == a.k_heads, "k_new has %d heads; expected k's %d heads", a.k_heads,
             cache.heads);
  t.cache.k.require_channels(a.k.channels, "with k_new's head size");
  if (t.v_new) t.cache.v.require_channels(a.v.channels, "with v_new's head size");
  check_vector(t.new_k_len, device, Type::kInt32, a.batch, "a length for each sequence");

  a.k.cache = cache.k.rows;
  a.v.cache = cache.v.rows;
  a.k.quantisation = cache.k.quantisation;
  a.v.quantisation = cache.v.quantisation;
  a.k_len = cache.k_len;
  a.new_k_len = t.new_k_len.vector<int32_t>();
  a.pages = cache.pages;
  a.capacity = cache.tokens;
}

void read_rotary(const Tensors& t, const Options& options, int64_t start, Device device,
                 Append& a) {
  if (!t.cos && !t.sin) {
    const auto refuse_if = [](bool is_set, const char* name) {
      FA_REQUIRE(!is_set, "%s is set, but cos and sin are missing; expected it only with them",
                 name);
    };
    refuse_if(options.has(kRotaryOptions), "rotary");
    refuse_if(start != 0, "rotary_start");
    refuse_if(static_cast<bool>(t.positions), "positions");
    refuse_if(static_cast<bool>(t.q_rotary), "q_rotary");
    return;
  }
  for (const Tensor* table : {&t.cos, &t.sin}) {
    table->require_on(device);
    table->require_type(Type::kFp32);
    table->require_rank(2, "[positions, rotated channels / 2]");
  }
  t.sin.require_shape(2, t.cos.shape(), "that of cos");
  const bool interleaved = options.has(FLASHATTN_ROTARY_INTERLEAVED);
  FA_REQUIRE(interleaved != options.has(FLASHATTN_ROTARY_HALVES),
             "rotary is %s; expected one of interleaved and halves with cos and sin",
             interleaved ? "set both ways" : "not set");
  const int pairs = bounded(t.cos, 1, "number of channel pairs", 1, a.k.channels / 2);
  FA_REQUIRE(0 <= start && start <= a.k.channels - 2 * pairs,
             "rotary_start is %" PRId64 "; expected 0 to %d, to rotate %d of %d channels", start,
             a.k.channels - 2 * pairs, 2 * pairs, a.k.channels);
  a.rotary = {t.cos.matrix<const float>(),
              t.sin.matrix<const float>(),
              bounded(t.cos, 0, "number of positions", 0, INT32_MAX),
              pairs,
              static_cast<int>(start),
              interleaved};
}

void read_positions(const Tensors& t, Device device, Append& a) {
  FA_REQUIRE(!t.positions || !t.parents,
             "positions and parents are both set; expected one of them at most");
  a.positions = read_token_numbers(t.positions, t.k_new, device, "one for each new token");
  a.parents = read_token_numbers(t.parents, t.k_new, device, "one for each new token");
}

void check_outputs(const Tensors& t, const Append& a) {
  const auto check = [&t](const Tensor& output) {
    if (!output) return;
    output.require_writable({&t.k_new, &t.v_new, &t.q, &t.q_rotary, &t.cu_q, &t.cos, &t.sin,
                             &t.positions, &t.parents, &t.new_k_len});
    t.cache.require_apart_from(output);
  };
  FA_REQUIRE(!a.dynamic_scales || a.k.cache.type != Type::kMla656,
             "dynamic_scales is set, but k has type mla656; expected it unset, as such tokens "
             "always get scales of their own");
  bool computes_scales = false;
  for (const StoredTensors* side : {&t.cache.k, &t.cache.v}) {
    check(side->stored);
    if (!a.dynamic_scales || !is_quantised(side->stored.type())) continue;
    side->scale.require_shape(4, shape_ending_in(side->stored, 1).data(),
                              "one for each token and head, with dynamic_scales");
    check(side->scale);
    const bool is_unsigned = lowest_of(side->stored.type()) == 0;
    FA_REQUIRE(side->zero || !is_unsigned,
               "%s is missing; expected it with dynamic_scales, as %s has type %s and no scale "
               "alone makes room for a negative number",
               side->zero.name(), side->stored.name(), name_of(side->stored.type()));
    computes_scales = true;
  }
  FA_REQUIRE(computes_scales == a.dynamic_scales,
             "dynamic_scales is set, but k has type %s; expected a quantised k or v",
             name_of(a.k.cache.type));
  if (a.q_heads > 0) check(t.queries());
  check(t.new_k_len);
}

Append validate(const flashattn_stream& stream, const flashattn_append_args& args) {
  const Options options("append", args.options, kKnownOptions);
  const Tensors t(args);
  Append a{};
  a.dynamic_scales = options.has(FLASHATTN_DYNAMIC_SCALES);
  read_new_tokens(t, stream.device, a);
  read_cache(t, stream.device, a);
  read_rotary(t, options, args.rotary_start, stream.device, a);
  read_positions(t, stream.device, a);
  read_queries(t, a);
  check_outputs(t, a);
  a.faults = stream.queue.faults;
  return a;
}

uint64_t workspace_of(const Append& a) {
  const bool holds_integers =
      is_quantised_integer(a.k.cache.type) || is_quantised_integer(a.v.cache.type);
  return holds_integers ? a.all_tokens() * sizeof *a.token_faults : 0;
}

}  // namespace

flashattn_plan plan_append(flashattn_stream& stream, const flashattn_append_args& args) {
  const Append a = validate(stream, args);
  if (a.batch == 0) return empty_plan("there are no sequences");
  flashattn_plan plan{};
  add_kernel(plan, {FLASHATTN_KERNEL_APPEND}, workspace_of(a));
  describe(plan, "append %s to %s %s, rotating %d channels", name_of(a.k.fresh.type),
           a.pages ? "paged" : "contiguous", name_of(a.k.cache.type), 2 * a.rotary.pairs);
  return plan;
}

void run_append(flashattn_stream& stream, const flashattn_append_args& args, Workspace workspace) {
  Append a = validate(stream, args);
  if (a.batch == 0) return;
  require_workspace(workspace, workspace_of(a));
  if (workspace_of(a) > 0) a.token_faults = static_cast<Fault*>(workspace.data);
  stream.backend.append(stream.queue, a);
}

}  // namespace flashattn
