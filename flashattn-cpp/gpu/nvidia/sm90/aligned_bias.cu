// TMA needs rows that are aligned to 16 bytes, which a dense bias has only at one length in eight.
// If enough heads or sequences share it, a copy with padded rows costs less than reading it
// without.
#include "gpu/dispatch/carver.h"
#include "gpu/kernels/general/general.h"
#include "gpu/nvidia/repack/copy.h"
#include "gpu/nvidia/sm90/backward/backward.h"
#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/kernels.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

constexpr int kLeastUses = 4;
constexpr int kLeastQueries = 256;
constexpr uint64_t kMostBytes = 256 << 20;

Repacking twin_of(const Attention& a, void* workspace) {
  const Rows& bias = a.bias;
  const int entries = bias.batch_stride != 0 ? a.batch : 1;
  const int heads = bias.head_stride != 0 ? a.q_heads : 1;
  const int64_t row = round_up(a.survey.keys, 8);
  const Rows packed{
      workspace,   bias.type,           entries > 1 ? row * heads * a.survey.queries : 0,
      row * heads, heads > 1 ? row : 0, 1};
  return {bias, packed, Tokens::kAll, entries, a.survey.queries, heads, a.survey.keys, {}};
}

uint64_t twin_bytes(const Attention& a) {
  const Repacking twin = twin_of(a, nullptr);
  return twin.packed.token_stride * twin.tokens * twin.entries * bytes_of(twin.packed.type);
}

template <class Call>
Call with_twin(const Call& call, void* workspace) {
  Call left = call;
  Attention& a = attention_of(left);
  a.bias = twin_of(a, workspace).packed;
  return left;
}

// A bias whose rows overlap, as a relative one's do, is not made into a matrix.
template <class Call>
bool wants(const Call& call) {
  const Attention& a = attention_of(call);
  if (a.bias.data == nullptr || a.survey || bytes_of(a.q.type) != 2 || can_map_bias(a))
    return false;
  const Repacking twin = twin_of(a, nullptr);
  return a.bias.token_stride >= a.survey.keys && a.bias.channel_stride == 1 &&
         a.mean_queries() >= kLeastQueries && twin_bytes(a) <= kMostBytes &&
         int64_t{a.batch} * a.q_heads >= int64_t{kLeastUses} * twin.entries * twin.heads &&
         stages_bias(with_twin(call, Carver(nullptr).at(0)));
}

template <class Call>
Kernel<Call> aligning(Features accepts) {
  const auto run = [](const Task<Call>& task, void* workspace) {
    const Attention& a = attention_of(task.call);
    pack_rows(task.queue, a, twin_of(a, workspace));
  };
  return {
      .name = "align bias",
      .id = {FLASHATTN_KERNEL_GATHER},
      .accepts = accepts,
      .wants = wants<Call>,
      .prepared_call = with_twin<Call>,
      .workspace_bytes = [](const Task<Call>& task) { return twin_bytes(attention_of(task.call)); },
      .run = run};
}

}  // namespace

AttentionKernel align_bias() { return aligning<Attention>(general::kForwardFeatures); }

BackwardKernel align_bias_backward() { return aligning<Backward>(general::kBackwardFeatures); }

}  // namespace flashattn::gpu::nvidia::sm90
