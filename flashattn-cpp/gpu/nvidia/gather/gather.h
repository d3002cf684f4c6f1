// Prompts over a cache that no forward kernel reads at full speed. Their keys and values are copied
// into the workspace, contiguous and in the type of q, and attended there. With an 8-bit q they
// stay codes. See docs/kernels/chunks.md.
#pragma once

#include "gpu/dispatch/route.h"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia {

// A plug-in's kernels for the parts of such a call.
struct GatherKernels {
  GatherKernels(const AttentionKernel& chunks, const AttentionKernel& forward,
                const AttentionKernel& wide_prompts, const Kernels<Attention>& others);

  bool (*chunks_pay)(const Queue& queue, const Attention& a);
  Kernels<Attention> chunks;   // for gathered sequences, if they pay
  Kernels<Attention> forward;  // if not
  Kernels<Attention> rest;     // for the others
};

Obstacle gather_obstacle(const Attention& a);
bool gather_pays(const GatherKernels& kernels, const Queue& queue, const Attention& a);
uint64_t gather_workspace(const GatherKernels& kernels, const AttentionTask& task);
void describe_gather(const GatherKernels& kernels, const AttentionTask& task, flashattn_plan& plan);
void run_gather(const GatherKernels& kernels, const AttentionTask& task, void* workspace);

template <AttentionKernel (*kChunks)(), AttentionKernel (*kForward)(),
          AttentionKernel (*kWidePrompts)() = wide_forward, AttentionKernel (*... kOthers)()>
AttentionKernel gathering(bool (*wants)(const Attention&)) {
  // Never destroyed, as the plug-in's own lists are not.
  static const GatherKernels* const kernels =
      new GatherKernels(kChunks(), kForward(), kWidePrompts(), {kOthers()...});
  return {
      .name = "gather",
      .id = {FLASHATTN_KERNEL_GATHER},
      .accepts = kBasicFeatures + kScoreFeatures + kCacheFeatures +
                 Features{Feature::kDropout, Feature::kTree, Feature::kProbs, Feature::kRanges,
                          Feature::kEightBitQuery},
      .wants = wants,
      .pays = [](const Queue& queue,
                 const Attention& a) { return gather_pays(*kernels, queue, a); },
      .why_not = gather_obstacle,
      .workspace_bytes = [](const AttentionTask& task) { return gather_workspace(*kernels, task); },
      .describe = [](const AttentionTask& task,
                     flashattn_plan& plan) { describe_gather(*kernels, task, plan); },
      .run = [](const AttentionTask& task, void* space) { run_gather(*kernels, task, space); }};
}

}  // namespace flashattn::gpu::nvidia
