// The sm80 plug-in: its kernels, in order of preference.
#include "gpu/kernels/plugin.h"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/sm80/kernels.h"
#include "gpu/nvidia/survey/documents.h"

namespace flashattn::gpu::nvidia::sm80 {
namespace {

// As measured on an H100.
bool is_short(const Attention& a) {
  return a.mean_keys() <= (short_head_size(a) <= 64 ? 256 : 160);
}

Plugin make_plugin() {
  Plugin plugin{};
  plugin.attention = {short_sequences(is_short),
                      survey(),
                      documents<Attention, forward>(),
                      latent(),
                      whole_step(),
                      decode(),
                      regrouped_forward(),
                      gather(),
                      chunk(),
                      forward(),
                      decode_prompts(),
                      wide_decode(),
                      wide_chunk(),
                      wide_forward(),
                      repack(),
                      fp32::decode(),
                      fp32::forward(),
                      general::listed(),
                      general::forward()};
  plugin.probs = {probabilities()};
  plugin.backward = {backward_survey(),    documents<Backward, backward>(),
                     regrouped_backward(), backward(),
                     wide_backward(),      repack_backward(),
                     fp32::backward(),     general::backward()};
  plugin.softmax_matmul = {softmax_matmul(), general::softmax_matmul()};
  plugin.tile_selector = tile_selector();
  plugin.survey = survey();
  return plugin;
}

}  // namespace
}  // namespace flashattn::gpu::nvidia::sm80

FA_EXPORT_PLUGIN(sm80, flashattn::gpu::nvidia::sm80::make_plugin)
