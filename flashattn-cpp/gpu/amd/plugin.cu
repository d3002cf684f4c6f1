// Which kernel takes which call on an AMD GPU, and the plug-in's one export.
#include "gpu/amd/mfma/decode.h"
#include "gpu/amd/mfma/forward.h"
#include "gpu/amd/mfma/latent.h"
#include "gpu/amd/runtime.h"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/operations.h"

namespace flashattn::gpu::amd {
namespace {

// Which sequences go to which kernel. It depends on a sequence's own number of queries, so that its
// result does not depend on the rest of the batch.
struct Route {
  Obstacle obstacle;     // if there is one, the general kernel takes all
  int decoded = 0;       // the sequences with up to this many queries are decoded
  bool forward = false;  // whether there may be longer ones
  bool latent = false;   // whether the latent kernel takes all instead
};

Route route(const Attention& a) {
  if (needs_latent_kernel(a)) return {latent_obstacle(a), 0, false, true};
  const int few = most_decoded_queries(a);
  const bool decodes = decodes_short_sequences(a);
  if (decodes && a.q_tokens <= few) return {{}, few};
  return {cache_obstacle(a), decodes ? few : 0, true};
}

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const Route taken = route(a);
  if (taken.obstacle) {
    explain(taken.obstacle, plan);
    return plan_general(queue, a, plan);
  }
  if (taken.latent) plan_latent(queue, a, latent_kernel_for, plan);
  if (taken.forward) plan_forward(queue, a, plan);
  if (taken.decoded > 0) plan_decode(queue, a, taken.decoded, plan);
}

void attention(const Queue& queue, const Attention& a, Workspace workspace) {
  const OnDevice device(queue);
  const Route taken = route(a);
  if (taken.obstacle) {
    run_general(queue, a, workspace);
  } else if (taken.latent) {
    run_latent(queue, a, latent_kernel_for, workspace);
  } else {
    if (taken.forward) require_workspace(workspace, forward_workspace(queue, a));
    if (taken.decoded > 0) run_decode(queue, a, taken.decoded, workspace);
    if (taken.forward) run_forward(queue, a, taken.decoded + 1, workspace);
  }
  if (a.probs.data != nullptr) write_probs(queue, a);
}

void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan) {
  explain({"backward", "has no tuned kernel for AMD GPUs"}, plan);
  plan_general_backward(queue, call, plan);
}

void backward(const Queue& queue, const Backward& call, Workspace workspace) {
  const OnDevice device(queue);
  run_general_backward(queue, call, workspace);
}

void plan_softmax_matmul(const Queue& /*queue*/, const SoftmaxMatmul& call, flashattn_plan& plan) {
  explain({"softmax_matmul", "has no tuned kernel for AMD GPUs"}, plan);
  plan_general_matmul(call, plan);
}

void softmax_matmul(const Queue& queue, const SoftmaxMatmul& call, Workspace /*workspace*/) {
  const OnDevice device(queue);
  run_general_matmul(queue, call);
}

Backend make_backend() {
  Backend backend = runtime_backend();
  bind_shared_operations(backend);
  backend.plan_attention.bind<plan_attention>();
  backend.attention.bind<attention>();
  backend.plan_backward.bind<plan_backward>();
  backend.backward.bind<backward>();
  backend.plan_softmax_matmul.bind<plan_softmax_matmul>();
  backend.softmax_matmul.bind<softmax_matmul>();
  return backend;
}

}  // namespace
}  // namespace flashattn::gpu::amd

extern "C" __attribute__((visibility("default"))) const flashattn::Backend*
flashattn_plugin_rocm() {
  static const flashattn::Backend table = flashattn::gpu::amd::make_backend();
  return &table;
}
