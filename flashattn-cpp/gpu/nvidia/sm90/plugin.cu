// The sm90 plug-in: its kernels, in order of preference.
#include "gpu/kernels/plugin.h"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/survey/documents.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

// As measured on an H100.
bool is_short(const Attention& a) {
  const int size = short_head_size(a);
  return greater(a.mean_queries(), a.mean_keys()) <= (size == 32 ? 176 : size == 64 ? 128 : 80);
}

Plugin make_plugin() {
  Plugin plugin{};
  plugin.attention = {short_sequences(is_short),
                      small_calls(),
                      align_bias(),
                      survey(),
                      documents<Attention, forward>(),
                      latent(),
                      eight_bit(),
                      whole_step(),
                      decode(),
                      regrouped_forward(),
                      quantize_for_precision(),
                      gather(),
                      chunk(),
                      forward(),
                      decode_prompts(),
                      wide_decode(),
                      wide_chunk(),
                      wide_prompts(),
                      wide_forward(),
                      repack(),
                      fp32::decode(),
                      fp32::forward(),
                      general::listed(),
                      general::forward()};
  plugin.probs = {probabilities()};
  plugin.backward = {few_keys_backward(),  align_bias_backward(),
                     backward_survey(),    documents<Backward, backward>(),
                     regrouped_backward(), backward(),
                     wide_backward(),      repack_backward(),
                     fp32::backward(),     general::backward()};
  plugin.softmax_matmul = {softmax_matmul(), general::softmax_matmul()};
  plugin.tile_selector = tile_selector();
  plugin.survey = survey();
  return plugin;
}

}  // namespace
}  // namespace flashattn::gpu::nvidia::sm90

FA_EXPORT_PLUGIN(sm90, flashattn::gpu::nvidia::sm90::make_plugin)
