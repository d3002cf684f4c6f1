// The host's side of latent attention.
#pragma once

#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/decode/split_call.h"

namespace flashattn::gpu {

// A block is one worker. The call's q_rotary is set whenever there are rotary channels.
using LatentParams = DecodeParams;

struct LatentKernel {
  DecodeLauncher launch;
  const char* instruction;
  int step_keys;
  int shared_bytes;
  int most_blocks;  // on a multiprocessor
};

// Gives a plug-in's kernel for 16, 32 or 64 rows.
using LatentKernels = LatentKernel (*)(const Attention& a, int rows);

// Whether no other tuned kernel could take the call.
inline bool needs_latent_kernel(const Attention& a) {
  return a.indices || a.q_rotary.data != nullptr ||
         (a.values_from_keys && a.head_size > kLargestTunedHead);
}

Obstacle latent_obstacle(const Attention& a);

void plan_latent(const Queue& queue, const Attention& a, LatentKernels kernels,
                 flashattn_plan& plan);
void run_latent(const Queue& queue, const Attention& a, LatentKernels kernels, Workspace workspace);

}  // namespace flashattn::gpu
