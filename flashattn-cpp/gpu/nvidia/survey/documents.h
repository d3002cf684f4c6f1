// Ranges that cut a batch into packed documents are a ragged batch, whose tiles begin where the
// documents do and need no mask. Only the device knows whether they do. So both calls are launched,
// and one of them finds no query.
#pragma once

#include "gpu/dispatch/route.h"

namespace flashattn::gpu::nvidia {

bool may_be_documents(const Attention& a);

// The two calls, and their routes.
class Documents {
 public:
  Documents(const Kernels<Attention>& forward, const AttentionTask& task, void* workspace);

  bool is_routed() const { return is_routed_; }
  uint64_t workspace_bytes() const;
  void describe(flashattn_plan& plan) const;
  void run() const;

  // What the first launch finds.
  struct Found {
    int most;      // documents
    int* offsets;  // of each, in all of the batch's tokens
    int* k_len;    // of each: 0 if it is padding, which sees nothing
    int* q_len;    // of the masked call's sequences: 0 if there are documents
  };

 private:
  const Queue& queue_;
  Carver carver_;
  Found found_;
  Attention ragged_;
  Attention masked_;
  std::optional<Route<Attention>> ragged_route_;
  std::optional<Route<Attention>> masked_route_;
  bool is_routed_;
};

template <AttentionKernel (*kForward)()>
AttentionKernel documents() {
  // Never destroyed, as the plug-in's own lists are not.
  static const auto* const forward = new Kernels<Attention>{kForward()};
  return {
      .name = "documents",
      .id = {FLASHATTN_KERNEL_SURVEY},
      .accepts = kBasicFeatures - Feature::kLengths - Feature::kBatchInvariant +
                 Features{Feature::kRanges, Feature::kSoftcap, Feature::kAlibi},
      .wants = may_be_documents,
      .pays =
          [](const Queue& queue, const Attention& a) {
            return Documents(*forward, {queue, a, {}, {}}, nullptr).is_routed();
          },
      .workspace_bytes =
          [](const AttentionTask& task) {
            return Documents(*forward, task, nullptr).workspace_bytes();
          },
      .describe = [](const AttentionTask& task,
                     flashattn_plan& plan) { Documents(*forward, task, nullptr).describe(plan); },
      .run = [](const AttentionTask& task,
                void* space) { Documents(*forward, task, space).run(); }};
}

}  // namespace flashattn::gpu::nvidia
