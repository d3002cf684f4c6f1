#include "core/attention.h"

#include "core/attention_inputs.h"
#include "core/copy.h"
#include "core/latent.h"

namespace flashattn {
namespace {

void read_outputs(const flashattn_attention_args& args, const AttentionInputs& in, Device device,
                  Attention& a) {
  const Tensor out("out", args.out);
  const Tensor lse("lse", args.lse);
  const Tensor row_max("row_max", args.row_max);
  const Tensor row_sum("row_sum", args.row_sum);
  const Tensor probs("probs", args.probs);

  a.out = out ? in.read_like_out(out, device, a) : Rows{nullptr, in.result_type(), 0, 0, 0, 1};
  if (lse) a.lse = in.read_like_lse(lse, device);
  if (row_max || row_sum) {
    FA_REQUIRE(row_max && row_sum,
               "%s is missing; expected both of row_max and row_sum, or neither",
               row_max ? "row_sum" : "row_max");
    a.row_max = in.read_like_lse(row_max, device);
    a.row_sum = in.read_like_lse(row_sum, device);
  }
  if (probs) {
    refuse_with_indices(static_cast<bool>(in.indices), "probs");
    FA_REQUIRE(lse, "lse is missing; expected it with probs");
    probs.require_type(in.result_type(), in.result_type_source());
    a.probs = in.read_by_score(probs, false, device, a);
    a.probs_queries = static_cast<int>(probs.size(2));
    a.probs_keys = static_cast<int>(probs.size(3));
  }
  const auto outputs = {&out, &lse, &row_max, &row_sum, &probs};
  for (const Tensor* output : outputs) {
    if (*output) in.require_writable(*output, outputs);
  }
}

Attention validate(const flashattn_stream& stream, const flashattn_attention_args& args) {
  const AttentionInputs in(args);
  Attention a = in.read(stream, args);
  read_outputs(args, in, stream.device, a);
  return a;
}

bool has_work(const Attention& a) { return a.batch > 0 && a.q_tokens > 0; }

}  // namespace

flashattn_plan plan_attention(flashattn_stream& stream, const flashattn_attention_args& args) {
  const Attention a = validate(stream, args);
  flashattn_plan plan = has_work(a) ? flashattn_plan{} : empty_plan("there are no queries");
  if (has_work(a)) stream.backend.plan_attention(stream.queue, a, plan);
  plan.offset_advance = offset_advance(a);
  return plan;
}

void run_attention(flashattn_stream& stream, const flashattn_attention_args& args,
                   Workspace workspace) {
  const Attention a = validate(stream, args);
  FA_REQUIRE(args.out != nullptr, "out is missing");
  if (has_work(a)) {
    stream.backend.attention(stream.queue, a, workspace);
  } else if (a.probs.data != nullptr) {
    clear_tensor(stream, {"probs", args.probs});
  }
  const bool has_padding =
      a.cu_q ? (args.options & FLASHATTN_ALL_ROWS) != 0 : a.q_len && a.batch > 0;
  if (has_padding && a.q_tokens > 0) stream.backend.blank_padding(stream.queue, a);
}

}  // namespace flashattn
