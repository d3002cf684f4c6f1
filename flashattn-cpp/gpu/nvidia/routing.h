// Which kernel takes which call, for any NVIDIA plug-in.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/latent/latent.h"

namespace flashattn::gpu::nvidia {

// A plug-in's own kernels. Each plan adds to what the plan holds.
struct TunedKernels {
  Obstacle (*forward_obstacle)(const Attention& a);
  uint64_t (*forward_workspace)(const Queue& queue, const Attention& a);
  void (*plan_forward)(const Queue& queue, const Attention& a, flashattn_plan& plan);
  // Leaves out ragged sequences with fewer than `least_queries` queries, and does not write probs.
  void (*run_forward)(const Queue& queue, const Attention& a, int least_queries,
                      Workspace workspace);

  Obstacle (*backward_obstacle)(const Backward& call);
  void (*plan_backward)(const Queue& queue, const Backward& call, flashattn_plan& plan);
  void (*run_backward)(const Queue& queue, const Backward& call, Workspace workspace);

  LatentKernels latent;

  // Forward with an 8-bit q, which does not write probs. All are null if there is no such kernel.
  Obstacle (*eight_bit_obstacle)(const Attention& a) = nullptr;
  uint64_t (*eight_bit_workspace)(const Queue& queue, const Attention& a) = nullptr;
  void (*plan_eight_bit)(const Queue& queue, const Attention& a, flashattn_plan& plan) = nullptr;
  void (*run_eight_bit)(const Queue& queue, const Attention& a, Workspace workspace) = nullptr;
};

// Each plug-in defines this.
const TunedKernels& tuned_kernels();

// What a plug-in exports.
const Backend* plugin_backend();

}  // namespace flashattn::gpu::nvidia
