// The sm90 plug-in's table: which kernel takes which call.
#include "cuda/general.h"
#include "sm90/forward/forward.h"

namespace flashattn::sm90 {
namespace {

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  if (const Obstacle obstacle = forward_obstacle(a)) {
    cuda::plan_general(queue, a, plan);
    std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason, "%s %s", obstacle.subject,
                  obstacle.predicate);
  } else {
    plan_forward(queue, a, plan);
  }
}

void attention(const Queue& queue, const Attention& a, Workspace workspace) {
  const cuda::OnDevice device(queue);
  if (forward_obstacle(a)) {
    cuda::run_general(queue, a, workspace);
  } else {
    run_forward(queue, a, workspace);
  }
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
