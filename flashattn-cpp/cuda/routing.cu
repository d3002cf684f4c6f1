#include "cuda/decode/decode.h"
#include "cuda/general.h"
#include "cuda/routing.h"

namespace flashattn::cuda {
namespace {

// Which sequences go to which kernel. It depends on a sequence's own number of queries, so that its
// result does not depend on the rest of the batch.
struct Route {
  Obstacle obstacle;     // if there is one, the general kernel takes all
  int decoded = 0;       // the sequences with up to this many queries are decoded
  bool forward = false;  // whether there may be longer ones
};

Route route(const Attention& a) {
  const Obstacle not_decoded = decode_obstacle(a);
  const int few = most_decoded_queries(a);
  const bool quantised = is_quantised(a.k.type) || is_quantised(a.v.type);
  // Without a cache, ragged sequences are prompts, and short ones are not worth two more launches.
  const bool decodes = !not_decoded && (a.cu_q ? static_cast<bool>(a.k_len) : a.q_tokens <= few);
  if (decodes && a.q_tokens <= few) return {{}, few};
  const Obstacle not_forward = tuned_kernels().forward_obstacle(a);
  if (not_forward && quantised) return {not_decoded, kMaxTokens};
  return {not_forward, decodes ? few : 0, true};
}

void explain(Obstacle obstacle, flashattn_plan& plan) {
  std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason, "%s %s", obstacle.subject,
                obstacle.predicate);
}

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const Route taken = route(a);
  if (taken.obstacle) {
    explain(taken.obstacle, plan);
    return plan_general(queue, a, plan);
  }
  if (taken.forward) tuned_kernels().plan_forward(queue, a, plan);
  if (taken.decoded > 0) plan_decode(queue, a, taken.decoded, plan);
}

void attention(const Queue& queue, const Attention& a, Workspace workspace) {
  const OnDevice device(queue);
  const TunedKernels& tuned = tuned_kernels();
  const Route taken = route(a);
  if (taken.obstacle) {
    run_general(queue, a, workspace);
  } else {
    if (taken.forward && taken.decoded > 0) {
      require_workspace(workspace, tuned.forward_workspace(queue, a));
    }
    if (taken.decoded > 0) run_decode(queue, a, taken.decoded, workspace);
    if (taken.forward) tuned.run_forward(queue, a, taken.decoded + 1, workspace);
  }
  if (a.probs.data != nullptr) write_probs(queue, a);
}

void plan_backward(const Queue& queue, const Backward& call, flashattn_plan& plan) {
  const Obstacle obstacle = tuned_kernels().backward_obstacle(call);
  if (!obstacle) return tuned_kernels().plan_backward(queue, call, plan);
  explain(obstacle, plan);
  plan_general_backward(queue, call, plan);
}

void backward(const Queue& queue, const Backward& call, Workspace workspace) {
  const OnDevice device(queue);
  if (tuned_kernels().backward_obstacle(call)) return run_general_backward(queue, call, workspace);
  tuned_kernels().run_backward(queue, call, workspace);
}

}  // namespace

const Backend* plugin_backend() {
  static const Backend table = [] {
    Backend backend = runtime_backend();
    backend.plan_attention.bind<plan_attention>();
    backend.attention.bind<attention>();
    backend.plan_backward.bind<plan_backward>();
    backend.backward.bind<backward>();
    return backend;
  }();
  return &table;
}

}  // namespace flashattn::cuda
