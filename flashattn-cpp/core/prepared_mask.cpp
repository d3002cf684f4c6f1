#include "core/prepared_mask.h"

#include "core/arguments.h"
#include "core/attention_inputs.h"

namespace flashattn {
namespace {

constexpr uintptr_t kAlignment = 16;

uint64_t prepared_bytes(const flashattn_stream& stream, Attention a) {
  a.survey.prepared = nullptr;
  uint64_t bytes = 0;
  if (a.has_tables() && a.batch > 0 && a.q_tokens > 0) stream.backend.measure_tables(a, bytes);
  return bytes;
}

Attention validate(const flashattn_stream& stream, const flashattn_attention_args& args) {
  const AttentionInputs in(args);
  FA_REQUIRE(in.mask || in.bias || in.ranges,
             "mask, bias and ranges are all missing; expected one of them to prepare");
  const Attention a = in.read(stream, args);
  if (in.prepared_mask) in.require_writable(in.prepared_mask, {});
  return a;
}

}  // namespace

void read_prepared_mask(const Tensor& t, const flashattn_stream& stream, Attention& a) {
  if (!t) return;
  check_vector(t, stream.device, Type::kUint8, static_cast<int64_t>(prepared_bytes(stream, a)),
               "as prepared for this call's mask, bias, ranges and lengths");
  if (t.elements() == 0) return;
  FA_REQUIRE(
      t.stride(0) == 1 && reinterpret_cast<uintptr_t>(t.data()) % kAlignment == 0,
      "prepared_mask has gaps or is not aligned; expected it packed and aligned to 16 bytes");
  a.survey.prepared = t.data();
}

flashattn_plan plan_prepare_mask(flashattn_stream& stream, const flashattn_attention_args& args) {
  flashattn_plan plan{};
  plan.prepared_mask_bytes = prepared_bytes(stream, validate(stream, args));
  if (plan.prepared_mask_bytes == 0) return empty_plan("there is nothing to prepare");
  add_kernel(plan, {FLASHATTN_KERNEL_SURVEY}, 0);
  describe(plan, "survey");
  return plan;
}

void run_prepare_mask(flashattn_stream& stream, const flashattn_attention_args& args,
                      Workspace /*workspace*/) {
  const Attention a = validate(stream, args);
  FA_REQUIRE(args.prepared_mask != nullptr, "prepared_mask is missing");
  if (a.survey.prepared != nullptr) stream.backend.prepare_tables(stream.queue, a);
}

}  // namespace flashattn
