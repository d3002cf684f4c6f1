// Ranges that cut a batch into packed documents are a ragged batch, whose tiles begin where the
// documents do and need no mask. Only the device knows whether they do. So both calls are launched,
// and one of them finds no query.
#pragma once

#include "gpu/dispatch/route.h"

namespace flashattn::gpu::nvidia {

// What the first launch finds.
struct FoundDocuments {
  int most;      // documents
  int* offsets;  // of each, in all of the batch's tokens; all 0 if there are none
  int* k_len;    // of each: 0 if it is padding, which sees nothing
  int* lengths;  // of the masked call's sequences: 0 if there are documents
};

// The two calls, and their routes.
template <class Call>
class Documents {
 public:
  static bool are_possible(const Call& call);

  Documents(const Kernels<Call>& kernels, const Task<Call>& task, void* workspace);

  bool is_routed() const { return is_routed_; }
  uint64_t workspace_bytes() const;
  void describe(flashattn_plan& plan) const;
  void run() const;

 private:
  const Queue& queue_;
  Carver carver_;
  FoundDocuments found_;
  Call ragged_;
  Call masked_;
  std::optional<Route<Call>> ragged_route_;
  std::optional<Route<Call>> masked_route_;
  bool is_routed_;
};

// Both calls go to kTuned.
template <class Call, Kernel<Call> (*kTuned)()>
Kernel<Call> documents() {
  using Own = Documents<Call>;
  // Never destroyed, as the plug-in's own lists are not.
  static const auto* const tuned = new Kernels<Call>{kTuned()};
  constexpr Features kCarried =
      kBasicFeatures - Feature::kLengths - Feature::kBatchInvariant +
      Features{Feature::kRanges, Feature::kSoftcap, Feature::kAlibi, Feature::kDeterministic};
  return {.name = "documents",
          .id = {FLASHATTN_KERNEL_SURVEY},
          // Both calls would write the gradient of the sinks.
          .accepts = std::is_same_v<Call, Backward> ? kCarried - Feature::kSinks : kCarried,
          .wants = Own::are_possible,
          .pays =
              [](const Queue& queue, const Call& call) {
                return Own(*tuned, {queue, call, {}, {}}, nullptr).is_routed();
              },
          .workspace_bytes =
              [](const Task<Call>& task) { return Own(*tuned, task, nullptr).workspace_bytes(); },
          .describe = [](const Task<Call>& task,
                         flashattn_plan& plan) { Own(*tuned, task, nullptr).describe(plan); },
          .run = [](const Task<Call>& task, void* space) { Own(*tuned, task, space).run(); }};
}

}  // namespace flashattn::gpu::nvidia
