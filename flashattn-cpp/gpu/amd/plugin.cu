// The rocm plug-in: its kernels, in order of preference.
#include "gpu/amd/mfma/kernels.h"
#include "gpu/kernels/plugin.h"

namespace flashattn::gpu::amd {
namespace {

Plugin make_plugin() {
  Plugin plugin{};
  plugin.attention = {latent(), decode(), forward(), general::listed(), general::forward()};
  plugin.probs = {probabilities()};
  plugin.backward = {general::backward()};
  plugin.softmax_matmul = {general::softmax_matmul()};
  return plugin;
}

}  // namespace
}  // namespace flashattn::gpu::amd

FA_EXPORT_PLUGIN(rocm, flashattn::gpu::amd::make_plugin)
