// Plans attention, and sends each sequence to the forward or the decoding kernel.
#include <initializer_list>

#include "common/features.h"
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/schedule.h"
#include "cpu/shared_prefix.h"

namespace flashattn::cpu {
namespace {

constexpr Features kAccepted = kBasicFeatures + kScoreFeatures + kCacheFeatures + kLatentFeatures +
                               Features{Feature::kFp32,  Feature::kEightBitQuery, Feature::kDropout,
                                        Feature::kProbs, Feature::kTree,          Feature::kRanges};

bool may_decode(const Attention& a) { return decodes(a, a.has_query_lengths() ? 1 : a.q_tokens); }

bool only_decodes(const Attention& a) { return decodes(a, a.q_tokens); }

bool shares(const Attention& a) { return may_decode(a) && may_share(a); }

// The start of the workspace, which the threads have in common. No call with tables shares.
uint64_t common_bytes(const Attention& a) {
  return shares(a) ? sizeof(float) * static_cast<uint64_t>(sharing_memory(a))
                   : Tables::bytes_for(a);
}

// For one thread. The kernels run one after the other, in the same memory.
uint64_t scratch_bytes(const Attention& a) {
  int64_t floats =
      only_decodes(a) && a.probs.data == nullptr ? decode_scratch(a) : forward_scratch(a);
  if (may_decode(a)) floats = greater(floats, decode_scratch(a));
  if (shares(a)) floats = greater(floats, sharing_scratch(a));
  return sizeof(float) * static_cast<uint64_t>(floats);
}

}  // namespace

void plan_attention(const Queue& /*queue*/, const Attention& a, flashattn_plan& plan) {
  require_accepted(features_of(a), kAccepted);
  const uint64_t bytes =
      common_bytes(a) +
      scratch_bytes(a) * static_cast<uint64_t>(upper_bound(a).useful_threads(threads()));
  if (!only_decodes(a)) {
    add_kernel(plan, {FLASHATTN_KERNEL_FORWARD}, bytes);
    describe(plan, "cpu %s %s, panels of %d rows x %d keys%s", instruction_set(), name_of(a.q.type),
             kernels().panel_rows, tile_keys_of(a), walk_text(a));
  }
  if (may_decode(a)) add_kernel(plan, {FLASHATTN_KERNEL_DECODE}, bytes);
  if (only_decodes(a)) {
    const bool wide = is_wide(a, most_rows(a));
    describe(plan, "cpu %s %s, decoding %d rows x %d keys%s", instruction_set(), name_of(a.q.type),
             wide ? kernels().panel_rows : kQuadRows, wide ? kWideKeys : kDecodeKeys, walk_text(a));
  } else if (may_decode(a)) {
    describe(plan, "decoding for few queries");
  }
  if (shares(a)) describe(plan, ", shared prefixes in panels");
  if (a.probs.data != nullptr) {
    add_kernel(plan, {FLASHATTN_KERNEL_PROBS});
    describe(plan, "probs");
  }
}

void measure_tables(const Attention& a, uint64_t& bytes) { bytes = Tables::bytes_for(a); }

// Without the band, so that it serves any call.
void prepare_tables(const Queue& /*queue*/, const Attention& a) {
  Attention whole = a;
  whole.window_left = whole.window_right = kUnbounded;
  whole.chunk = 0;
  whole.survey.prepared = nullptr;
  const Tables written(whole, a.survey.prepared);
}

void attention(const Queue& /*queue*/, const Attention& a, Workspace workspace) {
  require_accepted(features_of(a), kAccepted);
  const uint64_t bytes = scratch_bytes(a);
  const uint64_t common = common_bytes(a);
  require_workspace(workspace, common + bytes);
  const uint64_t seats = lesser<uint64_t>(threads(), (workspace.bytes - common) / bytes);
  auto* const memory = static_cast<float*>(workspace.data);
  const uint64_t common_floats = common / sizeof(float);
  const Tables tables(a, memory);
  Call call{a,
            kernels(),
            memory + common_floats,
            static_cast<int>(seats),
            false,
            a.has_tables() ? &tables : nullptr};

  Load forward;
  Load decode;
  Load all;
  const int alike = a.has_lengths() || a.parents ? 1 : a.batch;
  for (int b = 0; b < a.batch; b += alike) {
    const Sequence sequence = read_sequence(a, b);
    call.has_bad_keys |= !a.indices && !check_keys(a, b, sequence);
    const int keys = a.indices ? listed_count(a, sequence) : keys_per_query(sequence);
    for (Load* load : {decodes(a, sequence.q_len) ? &decode : &forward, &all}) {
      load->add(a, alike, static_cast<double>(rows_of(a, sequence)), keys);
    }
  }
  for (int b = 0; a.kept && b < a.batch; ++b) check_lists(a, b);
  if (forward.rows > 0) run_forward(call, forward);
  if (decode.rows > 0 && shares(a)) {
    run_sharing(call, memory);
  } else if (decode.rows > 0) {
    run_decode(call, decode);
  }
  if (a.probs.data != nullptr) run_probs(call, all);
}

}  // namespace flashattn::cpu
