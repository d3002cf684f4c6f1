// The host's side of latent attention.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/decode/split_call.h"

namespace flashattn::gpu {

// A block is one worker. The call's q_rotary is set whenever there are rotary channels.
using LatentParams = DecodeParams;

// The instantiation of a plug-in's latent kernel that takes a call.
struct LatentVariant {
  DecodeLauncher launch;
  int step_keys;
  int shared_bytes;
  int most_blocks;  // on a multiprocessor
};

// Picks the variant for workers of 16, 32 or 64 rows.
using ChooseLatent = LatentVariant (*)(const Attention& a, int rows);

// Whether no other tuned kernel could take the call.
bool needs_latent_kernel(const Attention& a);

Obstacle latent_obstacle(const Attention& a);

uint64_t latent_workspace(ChooseLatent choose, const AttentionTask& task);
void describe_latent(ChooseLatent choose, const AttentionTask& task, flashattn_plan& plan);
void run_latent(ChooseLatent choose, const AttentionTask& task, void* workspace);

template <ChooseLatent kChoose>
AttentionKernel latent_attention(const char* name, int32_t instructions, Features accepts) {
  const auto workspace_bytes = [](const AttentionTask& task) {
    return latent_workspace(kChoose, task);
  };
  const auto describe_variant = [](const AttentionTask& task, flashattn_plan& plan) {
    describe_latent(kChoose, task, plan);
  };
  const auto run = [](const AttentionTask& task, void* workspace) {
    run_latent(kChoose, task, workspace);
  };
  return {.name = name,
          .id = {FLASHATTN_KERNEL_LATENT, instructions},
          .accepts = accepts,
          .wants = needs_latent_kernel,
          .why_not = latent_obstacle,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu
