// The sm90 plug-in's table: which kernel takes which call.
#include "cuda/decode/decode.h"
#include "cuda/general.h"
#include "sm90/forward/forward.h"

namespace flashattn::sm90 {
namespace {

// Which sequences go to which kernel. It depends on a sequence's own number of queries, so that its
// result does not depend on the rest of the batch.
struct Route {
  cuda::Obstacle obstacle;  // if there is one, the general kernel takes all
  int decoded = 0;          // the sequences with up to this many queries are decoded
  bool forward = false;     // whether there may be longer ones
};

Route route(const Attention& a) {
  const cuda::Obstacle not_decoded = cuda::decode_obstacle(a);
  const cuda::Obstacle not_forward = forward_obstacle(a);
  if (not_forward && (is_quantised(a.k.type) || is_quantised(a.v.type)))
    return {not_decoded, kMaxTokens};
  const int few = cuda::most_decoded_queries(a);
  // Without a cache, ragged sequences are prompts, and short ones are not worth two more launches.
  const bool decodes = !not_decoded && (a.cu_q ? static_cast<bool>(a.k_len) : a.q_tokens <= few);
  if (decodes && a.q_tokens <= few) return {{}, few};
  return {not_forward, decodes ? few : 0, true};
}

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const Route taken = route(a);
  if (taken.obstacle) {
    std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason, "%s %s",
                  taken.obstacle.subject, taken.obstacle.predicate);
    return cuda::plan_general(queue, a, plan);
  }
  if (taken.forward) plan_forward(queue, a, plan);
  if (taken.decoded > 0) cuda::plan_decode(queue, a, taken.decoded, plan);
}

void attention(const Queue& queue, const Attention& a, Workspace workspace) {
  const cuda::OnDevice device(queue);
  const Route taken = route(a);
  if (taken.obstacle) return cuda::run_general(queue, a, workspace);
  if (taken.forward && taken.decoded > 0) require_workspace(workspace, forward_workspace(queue, a));
  if (taken.decoded > 0) cuda::run_decode(queue, a, taken.decoded, workspace);
  if (taken.forward) run_forward(queue, a, taken.decoded + 1, workspace);
}

Backend make_backend() {
  Backend backend = cuda::runtime_backend();
  backend.plan_attention.bind<plan_attention>();
  backend.attention.bind<attention>();
  return backend;
}

}  // namespace
}  // namespace flashattn::sm90

extern "C" __attribute__((visibility("default"))) const flashattn::Backend*
flashattn_plugin_sm90() {
  static const flashattn::Backend backend = flashattn::sm90::make_backend();
  return &backend;
}
