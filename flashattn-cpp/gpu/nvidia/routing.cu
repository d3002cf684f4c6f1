#include "gpu/kernels/general/general.h"
#include "gpu/kernels/operations.h"
#include "gpu/nvidia/decode/decode.h"
#include "gpu/nvidia/precision.h"
#include "gpu/nvidia/regroup/regroup.h"
#include "gpu/nvidia/routing.h"
#include "gpu/nvidia/softmax/matmul.h"

namespace flashattn::gpu::nvidia {
namespace {

// Which sequences go to which kernel. It depends on a sequence's own number of queries, so that its
// result does not depend on the rest of the batch.
struct Route {
  Obstacle obstacle;     // if there is one, the general kernel takes all
  int decoded = 0;       // the sequences with up to this many queries are decoded
  bool forward = false;  // whether there may be longer ones
  // Whether the 8-bit kernel takes all instead, after the quantisation that `precision` allows.
  bool eight_bit = false;
  bool regrouped = false;  // whether the longer ones are, instead of going to the forward kernel
  bool latent = false;     // whether the latent kernels take all
};

Route route(const Attention& a) {
  if (needs_latent_kernel(a)) return {latent_obstacle(a), 0, false, false, false, true};
  if (is_quantised(a.q.type) && tuned_kernels().eight_bit_obstacle != nullptr) {
    return {tuned_kernels().eight_bit_obstacle(a), 0, false, true};
  }
  const int few = most_decoded_queries(a);
  const bool quantised = is_quantised(a.k.type) || is_quantised(a.v.type);
  const bool decodes = decodes_short_sequences(a);
  if (decodes && a.q_tokens <= few) return {{}, few};
  if (regroups(a)) return {{}, decodes ? few : 0, true, false, true};
  // Padded queries go where they would go without their lengths.
  if ((!decodes || a.q_len) && quantizes_first(a)) return {{}, 0, false, true};
  const Obstacle not_forward = tuned_kernels().forward_obstacle(a);
  if (not_forward && quantised) return {decode_obstacle(a), kMaxTokens};
  return {not_forward, decodes ? few : 0, true};
}

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const Route taken = route(a);
  if (taken.obstacle) {
    explain(taken.obstacle, plan);
    return plan_general(queue, a, plan);
  }
  if (taken.latent) return plan_latent(queue, a, tuned_kernels().latent, plan);
  if (taken.eight_bit) {
    if (is_quantised(a.q.type)) return tuned_kernels().plan_eight_bit(queue, a, plan);
    return plan_quantized(queue, a, plan);
  }
  if (taken.regrouped) {
    plan_regrouped(a, plan);
  } else if (taken.forward) {
    tuned_kernels().plan_forward(queue, a, plan);
  }
  if (taken.decoded > 0) plan_decode(queue, a, taken.decoded, plan);
}

void attention(const Queue& queue, const Attention& a, Workspace workspace) {
  const OnDevice device(queue);
  const TunedKernels& tuned = tuned_kernels();
  const Route taken = route(a);
  if (taken.obstacle) {
    run_general(queue, a, workspace);
  } else if (taken.latent) {
    run_latent(queue, a, tuned.latent, workspace);
  } else if (taken.eight_bit) {
    (is_quantised(a.q.type) ? tuned.run_eight_bit : run_quantized)(queue, a, workspace);
  } else {
    if (taken.forward && taken.decoded > 0) {
      require_workspace(
          workspace, taken.regrouped ? regrouped_workspace(a) : tuned.forward_workspace(queue, a));
    }
    if (taken.decoded > 0) run_decode(queue, a, taken.decoded, workspace);
    if (taken.forward) {
      (taken.regrouped ? run_regrouped : tuned.run_forward)(queue, a, taken.decoded + 1, workspace);
    }
  }
  if (a.probs.data != nullptr) write_probs(queue, a);
}

void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan) {
  if (regroups(call)) return plan_regrouped_backward(call, plan);
  const Obstacle obstacle = tuned_kernels().backward_obstacle(call);
  if (!obstacle) return tuned_kernels().plan_backward(queue, call, plan);
  explain(obstacle, plan);
  plan_general_backward(queue, call, plan);
}

void backward(const Queue& queue, const Backward& call, Workspace workspace) {
  const OnDevice device(queue);
  if (regroups(call)) return run_regrouped_backward(queue, call, workspace);
  if (tuned_kernels().backward_obstacle(call)) return run_general_backward(queue, call, workspace);
  tuned_kernels().run_backward(queue, call, workspace);
}

void plan_softmax_matmul(const Queue& /*queue*/, const SoftmaxMatmul& call, flashattn_plan& plan) {
  const Obstacle obstacle = matmul_obstacle(call);
  if (!obstacle) return plan_matmul(call, plan);
  explain(obstacle, plan);
  plan_general_matmul(call, plan);
}

void softmax_matmul(const Queue& queue, const SoftmaxMatmul& call, Workspace /*workspace*/) {
  const OnDevice device(queue);
  if (matmul_obstacle(call)) return run_general_matmul(queue, call);
  run_matmul(queue, call);
}

}  // namespace

const Backend* plugin_backend() {
  static const Backend table = [] {
    Backend backend = runtime_backend();
    bind_shared_operations(backend);
    backend.plan_attention.bind<plan_attention>();
    backend.attention.bind<attention>();
    backend.plan_backward.bind<plan_backward>();
    backend.backward.bind<backward>();
    backend.plan_softmax_matmul.bind<plan_softmax_matmul>();
    backend.softmax_matmul.bind<softmax_matmul>();
    return backend;
  }();
  return &table;
}

}  // namespace flashattn::gpu::nvidia
