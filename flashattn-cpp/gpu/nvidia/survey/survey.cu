#include "gpu/dispatch/carver.h"
#include "gpu/kernels/general/general.h"
#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/survey/survey.h"

namespace flashattn::gpu::nvidia {
namespace {

// A call with its Survey in a workspace, or else in its prepared mask.
class Layout {
 public:
  Layout(const Attention& a, void* workspace)
      : call_(a), carver_(a.survey.prepared != nullptr ? a.survey.prepared : workspace) {
    Survey& survey = call_.survey;
    const int spans = ceil_div(a.survey.keys, Survey::kSpan);
    const auto queries_of = [&](const Rows& t) {
      return t.token_stride != 0 ? a.survey.queries : 1;
    };
    const auto take_cells = [&](const Rows& t) {
      const int rows = ceil_div(queries_of(t), Survey::kCell);
      const int columns = spans * (Survey::kSpan / Survey::kCell);
      return take<uint8_t>(t.batch_stride != 0 || a.has_lengths(),
                           t.head_stride != 0 ? a.q_heads : 1, int64_t{rows} * columns,
                           rows > 1 ? columns : 0, 1);
    };
    // Lengths make a shared table's cells differ by sequence, but not its bits.
    if (a.bias.data != nullptr) survey.bias_cells = take_cells(a.bias);
    if (const Rows& t = a.mask; t.data != nullptr) {
      survey.mask_cells = take_cells(t);
      const int64_t span = int64_t{kSpanWords} * queries_of(t);
      survey.mask_bits =
          take<uint32_t>(t.batch_stride != 0, t.head_stride != 0 ? a.q_heads : 1,
                         span * (t.channel_stride != 0 ? spans : 1),
                         t.token_stride != 0 ? kSpanWords : 0, t.channel_stride != 0 ? span : 0);
    }
    take_seen(spans);
    survey.group = a.group();
  }

  const Attention& call() const { return call_; }
  uint64_t bytes() const { return call_.survey.prepared != nullptr ? 0 : carver_.bytes(); }

 private:
  static constexpr int kSpanWords = Survey::kSpan / 32;

  // A head's words are rounded up, so that a prepared mask's size tells its number of heads.
  void take_seen(int spans) {
    Survey& survey = call_.survey;
    const bool is_packed = call_.cu_k && !call_.k_len;
    const int heads = call_.tables_differ_by_head() ? call_.k_heads : 1;
    const int64_t own =
        is_packed ? int64_t{call_.k_tokens} / Survey::kSpan + call_.batch + 1 : spans;
    const int64_t each =
        round_up<int64_t>(kSpanWords * own, heads > 1 ? Carver::kAlignment / 4 : 1);
    const bool by_sequence =
        !is_packed && (call_.tables_differ_by_sequence() || call_.has_lengths());
    survey.seen = take<uint32_t>(by_sequence, heads, each, 0, 1);
    survey.seen_size = (by_sequence ? call_.batch : 1) * (heads * each);
    if (!is_packed) return;
    survey.seen.batch_stride = kSpanWords;
    survey.key_starts = call_.cu_k;
    survey.key_tokens = call_.k_tokens;
  }

  // A tensor with `each` elements for a head.
  template <class Element>
  Rows take(bool by_sequence, int heads, int64_t each, int64_t token_stride,
            int64_t channel_stride) {
    const int sequences = by_sequence ? call_.batch : 1;
    return {carver_.take<Element>(uint64_t{1} * sequences * heads * each),
            sizeof(Element) == 1 ? Type::kUint8 : Type::kInt32,
            sequences > 1 ? heads * each : 0,
            token_stride,
            heads > 1 ? each : 0,
            channel_stride};
  }

  Attention call_;
  Carver carver_;
};

Attention with_survey(const Attention& a, void* workspace) { return Layout(a, workspace).call(); }

Backward with_survey(const Backward& call, void* workspace) {
  Backward surveyed = call;
  surveyed.a = with_survey(call.a, workspace);
  return surveyed;
}

void run(const Queue& queue, const Attention& a) {
  if (a.survey.prepared != nullptr) return;
  if (a.mask.data != nullptr) read_table(queue, a, true);
  if (a.bias.data != nullptr) read_table(queue, a, false);
  if (!has_one_table(a)) find_seen_keys(queue, a);
}

template <class Call>
Kernel<Call> surveying(Features accepts) {
  return {
      .name = "survey",
      .id = {FLASHATTN_KERNEL_SURVEY},
      .accepts = accepts,
      .wants =
          [](const Call& call) {
            const Attention& a = attention_of(call);
            return a.has_tables() && !a.survey && bytes_of(a.q.type) == 2 && a.q_tokens > 0 &&
                   a.batch > 0;
          },
      .prepared_call = [](const Call& call,
                          void* workspace) { return with_survey(call, workspace); },
      .workspace_bytes =
          [](const Task<Call>& task) { return Layout(attention_of(task.call), nullptr).bytes(); },
      .run = [](const Task<Call>& task,
                void* space) { run(task.queue, with_survey(attention_of(task.call), space)); }};
}

}  // namespace

AttentionKernel survey() { return surveying<Attention>(general::kForwardFeatures); }

BackwardKernel backward_survey() { return surveying<Backward>(general::kBackwardFeatures); }

}  // namespace flashattn::gpu::nvidia
