#include "core/backward.h"

#include "core/arguments.h"
#include "core/attention_inputs.h"
#include "core/sized.h"

namespace flashattn {
namespace {

void refuse_caches(const CacheTensors& cache, Type q) {
  FA_REQUIRE(!cache.page_table, "page_table is set; expected dense or ragged k and v for backward");
  for (const StoredTensors* side : {&cache.k, &cache.v}) {
    const Tensor& t = side->stored;
    FA_REQUIRE(!is_quantised(t.type()),
               "%s has type %s; expected the type of q, as backward takes no quantised one",
               t.name(), name_of(t.type()));
    if (t) t.require_type(q, ", the type of q, in backward");
    for (const Tensor* factor : {&side->scale, &side->zero}) {
      FA_REQUIRE(!*factor, "%s is set; expected none for backward", factor->name());
    }
  }
}

Rows read_gradient(const Tensor& t, const Tensor& input, const char* why, Device device) {
  if (!t) return {nullptr, input.type(), 0, 0, 0, 1};
  t.require_type(input.type(), ", the type of q");
  t.require_shape(input.rank(), input.shape(), why);
  t.require_on(device);
  return t.rows(input.rank() == 4);
}

BiasSums read_bias_gradient(const Tensor& t, const AttentionInputs& in, Device device,
                            Attention& a) {
  FA_REQUIRE(in.bias, "d_bias is asked for, but bias is missing");
  const auto size = [&](int axis) { return static_cast<int>(in.bias.size(axis)); };
  BiasSums sums{{size(0), size(1), size(2), size(3)}, {}, in.bias.elements() > 0};
  if (!t) return sums;
  t.require_type(Type::kFp32);
  t.require_shape(in.bias.rank(), in.bias.shape(), "that of bias");
  sums.rows = in.read_by_score(t, true, device, a);
  return sums;
}

Backward validate(const flashattn_stream& stream, const flashattn_backward_args& args) {
  const Options options("backward", args.options,
                        FLASHATTN_DETERMINISTIC | FLASHATTN_BIAS_GRADIENT | FLASHATTN_MERGED_LSE);
  const flashattn_attention_args forward = read_sized("forward", args.forward);
  const AttentionInputs in(forward);
  in.q.require_floating();
  FA_REQUIRE((forward.options & FLASHATTN_V_FROM_K) == 0,
             "v_from_k is set; expected a v for backward, which has no latent form");
  in.refuse_forward_tensors("backward");
  FA_REQUIRE((forward.options & FLASHATTN_PRECISION) == 0,
             "precision is set; expected none for backward, which is exact");
  refuse_caches(in.cache, in.q.type());
  const Device device = stream.device;
  Backward b{};
  b.a = in.read(stream, forward);
  b.deterministic = options.has(FLASHATTN_DETERMINISTIC);
  b.has_merged_lse = options.has(FLASHATTN_MERGED_LSE);

  const Tensor out("out", forward.out);
  const Tensor lse("lse", forward.lse);
  const Tensor d_out("d_out", args.d_out);
  const Tensor d_lse("d_lse", args.d_lse);
  b.a.out = in.read_like_out(out, device, b.a);
  b.a.lse = in.read_like_lse(lse, device);
  b.d_out = in.read_like_out(d_out, device, b.a);
  if (d_lse) b.d_lse = in.read_like_lse(d_lse, device);

  const Tensor dq("dq", args.dq);
  const Tensor dk("dk", args.dk);
  const Tensor dv("dv", args.dv);
  const Tensor d_sinks("d_sinks", args.d_sinks);
  b.dq = read_gradient(dq, in.q, "that of q", device);
  b.dk = read_gradient(dk, in.cache.k.stored, "that of k", device);
  b.dv = read_gradient(dv, in.cache.v.stored, "that of v", device);
  FA_REQUIRE(!d_sinks || in.sinks, "d_sinks is set, but sinks is missing");
  check_vector(d_sinks, device, Type::kFp32, b.a.q_heads, "a number for each head of q");
  b.d_sinks = d_sinks.vector<float>();
  const Tensor d_bias("d_bias", args.d_bias);
  if (d_bias || options.has(FLASHATTN_BIAS_GRADIENT)) {
    b.d_bias = read_bias_gradient(d_bias, in, device, b.a);
  }
  for (const Tensor* output : {&dq, &dk, &dv, &d_sinks, &d_bias}) {
    if (*output)
      in.require_writable(*output, {&out, &lse, &d_out, &d_lse, &dq, &dk, &dv, &d_sinks, &d_bias});
  }
  b.a.batch = sequences_to_visit(b.a);
  return b;
}

}  // namespace

flashattn_plan plan_backward(flashattn_stream& stream, const flashattn_backward_args& args) {
  const Backward b = validate(stream, args);
  flashattn_plan plan{};
  stream.backend.plan_backward(stream.queue, b, plan);
  plan.offset_advance = offset_advance(b.a);
  return plan;
}

void run_backward(flashattn_stream& stream, const flashattn_backward_args& args,
                  Workspace workspace) {
  const Backward b = validate(stream, args);
  FA_REQUIRE(args.dq != nullptr, "dq is missing");
  FA_REQUIRE(args.dk != nullptr, "dk is missing");
  FA_REQUIRE(args.dv != nullptr, "dv is missing");
  FA_REQUIRE(args.d_bias != nullptr || !b.d_bias, "d_bias is missing");
  stream.backend.backward(stream.queue, b, workspace);
}

}  // namespace flashattn
