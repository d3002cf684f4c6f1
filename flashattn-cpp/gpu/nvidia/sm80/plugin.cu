// The sm80 plug-in's kernels and its one export.
#include "gpu/nvidia/routing.h"
#include "gpu/nvidia/sm80/backward/backward.h"
#include "gpu/nvidia/sm80/forward/forward.h"
#include "gpu/nvidia/sm80/latent.h"

const flashattn::gpu::nvidia::TunedKernels& flashattn::gpu::nvidia::tuned_kernels() {
  static constexpr TunedKernels kKernels{
      sm80::forward_obstacle,  sm80::forward_workspace, sm80::plan_forward, sm80::run_forward,
      sm80::backward_obstacle, sm80::plan_backward,     sm80::run_backward, sm80::choose_latent};
  return kKernels;
}

extern "C" __attribute__((visibility("default"))) const flashattn::Backend*
flashattn_plugin_sm80() {
  return flashattn::gpu::nvidia::plugin_backend();
}
