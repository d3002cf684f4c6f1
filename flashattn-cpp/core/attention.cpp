#include "core/attention.h"

#include <array>
#include <cfloat>
#include <cinttypes>
#include <cmath>

#include "core/tensor.h"

namespace flashattn {
namespace {

constexpr uint64_t kKnownOptions = FLASHATTN_CAUSAL | FLASHATTN_SCALE | FLASHATTN_DIAGONAL |
                                   FLASHATTN_WINDOW_LEFT | FLASHATTN_WINDOW_RIGHT;

struct Inputs {
  explicit Inputs(const flashattn_attention_args& args)
      : q("q", args.q),
        k("k", args.k),
        v("v", args.v),
        cu_q("cu_q", args.cu_q),
        cu_k("cu_k", args.cu_k),
        k_len("k_len", args.k_len) {}

  Tensor q, k, v, cu_q, cu_k, k_len;
};

int bounded(const Tensor& t, int axis, const char* what, int least, int most) {
  const int64_t size = t.size(axis);
  FA_REQUIRE(least <= size && size <= most,
             "%s has shape %s, so its %s is %" PRId64 "; expected %d to %d", t.name(),
             t.shape_text().c_str(), what, size, least, most);
  return static_cast<int>(size);
}

// Checks the rank of q or k, and returns the number of sequences that it holds.
int count_sequences(const Tensor& t, const Tensor& offsets, Device device) {
  if (!offsets) {
    FA_REQUIRE(t.rank() == 4,
               "%s has shape %s; expected [batch, tokens, heads, head size], or rank 3 with %s",
               t.name(), t.shape_text().c_str(), offsets.name());
    return bounded(t, 0, "batch", 0, kMaxTokens);
  }
  t.require_rank(3, "[tokens, heads, head size], since it has offsets");
  offsets.require_on(device);
  offsets.require_type(Type::kInt32);
  offsets.require_rank(1, "[batch + 1]");
  return bounded(offsets, 0, "length", 1, kMaxTokens) - 1;
}

// The shape of `t` with another size on its last axis.
std::array<int64_t, 4> shape_ending_in(const Tensor& t, int64_t last) {
  std::array<int64_t, 4> shape{};
  for (int axis = 0; axis < t.rank(); ++axis)
    shape[axis] = axis + 1 < t.rank() ? t.size(axis) : last;
  return shape;
}

void read_inputs(const Inputs& in, Device device, Attention& a) {
  in.q.require_floating();
  for (const Tensor* t : {&in.q, &in.k, &in.v}) {
    t->require_on(device);
    t->require_type(in.q.type(), ", the type of q");
  }
  a.batch = count_sequences(in.q, in.cu_q, device);
  const int k_batch = count_sequences(in.k, in.cu_k, device);
  FA_REQUIRE(k_batch == a.batch, "%s has a batch of %d sequences; expected %d, as %s has",
             in.cu_k ? "cu_k" : "k", k_batch, a.batch, in.cu_q ? "cu_q" : "q");
  in.v.require_rank(in.k.rank(), "that of k");

  a.q_tokens = bounded(in.q, -3, "number of tokens", 0, kMaxTokens);
  a.k_tokens = bounded(in.k, -3, "number of tokens", 0, kMaxTokens);
  a.q_heads = bounded(in.q, -2, "number of heads", 1, kMaxHeads);
  a.k_heads = bounded(in.k, -2, "number of heads", 1, kMaxHeads);
  a.head_size = bounded(in.q, -1, "head size", 1, kMaxHeadSize);
  a.value_size = bounded(in.v, -1, "head size", 1, kMaxHeadSize);
  FA_REQUIRE(a.q_heads % a.k_heads == 0, "q has %d heads; expected a multiple of k's %d heads",
             a.q_heads, a.k_heads);
  in.k.require_shape(in.k.rank(), shape_ending_in(in.k, a.head_size).data(), "with q's head size");
  in.v.require_shape(in.k.rank(), shape_ending_in(in.k, a.value_size).data(),
                     "as k but for the head size");
  if (in.k_len) {
    FA_REQUIRE(!in.cu_k, "k_len and cu_k are both set; expected one of them at most");
    const int64_t batch = a.batch;
    in.k_len.require_on(device);
    in.k_len.require_type(Type::kInt32);
    in.k_len.require_shape(1, &batch, "a length for each sequence");
  }

  a.q = in.q.rows(!in.cu_q);
  a.k = in.k.rows(!in.cu_k);
  a.v = in.v.rows(!in.cu_k);
  a.cu_q = in.cu_q.ints();
  a.cu_k = in.cu_k.ints();
  a.k_len = in.k_len.ints();
}

void read_outputs(const flashattn_attention_args& args, const Inputs& in, Device device,
                  Attention& a) {
  const Tensor out("out", args.out);
  const Tensor lse("lse", args.lse);
  const auto check = [&](const Tensor& t, const Tensor& sibling) {
    t.require_on(device);
    t.require_writable({&in.q, &in.k, &in.v, &in.cu_q, &in.cu_k, &in.k_len, &sibling});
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
  FA_REQUIRE((args.options & ~kKnownOptions) == 0,
             "options has the bits 0x%" PRIx64 ", which this release does not know",
             args.options & ~kKnownOptions);
  const auto is_set = [&](uint64_t option) { return (args.options & option) != 0; };

  // Kernels work with scale * log2(e), which has to be finite as well.
  const double scale = is_set(FLASHATTN_SCALE) ? args.scale : 1 / std::sqrt(a.head_size);
  FA_REQUIRE(std::abs(scale) <= FLT_MAX / 2, "scale is %g; expected a finite number within +-%g",
             scale, FLT_MAX / 2);
  a.scale = static_cast<float>(scale);

  a.has_diagonal = is_set(FLASHATTN_DIAGONAL);
  a.diagonal = a.has_diagonal ? args.diagonal : 0;
  FA_REQUIRE(-kMaxDiagonal <= a.diagonal && a.diagonal <= kMaxDiagonal,
             "diagonal is %" PRId64 "; expected a number within +-2^40", a.diagonal);
  a.window_left = read_window("window_left", is_set(FLASHATTN_WINDOW_LEFT), args.window_left);
  a.window_right = read_window("window_right", is_set(FLASHATTN_WINDOW_RIGHT), args.window_right);
  if (is_set(FLASHATTN_CAUSAL)) a.window_right = 0;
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
