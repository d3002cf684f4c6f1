// The sm90 plug-in's kernels and its one export.
#include "gpu/nvidia/routing.h"
#include "gpu/nvidia/sm90/backward/backward.h"
#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/latent/latent.h"

const flashattn::gpu::nvidia::TunedKernels& flashattn::gpu::nvidia::tuned_kernels() {
  static constexpr TunedKernels kKernels{
      sm90::forward_obstacle,    sm90::forward_workspace, sm90::plan_forward,
      sm90::run_forward,         sm90::backward_obstacle, sm90::plan_backward,
      sm90::run_backward,        sm90::choose_latent,     sm90::eight_bit_obstacle,
      sm90::eight_bit_workspace, sm90::plan_eight_bit,    sm90::run_eight_bit};
  return kKernels;
}

extern "C" __attribute__((visibility("default"))) const flashattn::Backend*
flashattn_plugin_sm90() {
  return flashattn::gpu::nvidia::plugin_backend();
}
