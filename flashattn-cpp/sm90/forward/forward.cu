#include <utility>

#include "sm90/forward/forward.h"
#include "sm90/tensor_map.h"

namespace flashattn::sm90 {
namespace {

// The smallest shape that holds the call's heads, or kForwardShapeCount.
int choose_shape(const Attention& a) {
  int index = 0;
  while (index < kForwardShapeCount && (a.head_size > kForwardShapes[index].head_size ||
                                        a.value_size > kForwardShapes[index].value_size)) {
    ++index;
  }
  return index;
}

template <int... kIndex>
auto launcher(Type type, int shape, std::integer_sequence<int, kIndex...>) {
  using Launcher = void (*)(const Queue&, const ForwardParams&);
  constexpr Launcher kBf16[] = {launch_forward<ForwardConfig<Type::kBf16, kIndex>>...};
  constexpr Launcher kFp16[] = {launch_forward<ForwardConfig<Type::kFp16, kIndex>>...};
  return type == Type::kBf16 ? kBf16[shape] : kFp16[shape];
}

cuda::SchedulePlan plan_schedule(const Queue& queue, const Attention& a,
                                 const ForwardShape& shape) {
  return {a, shape.tile_rows(), queue.multiprocessors};
}

}  // namespace

Obstacle forward_obstacle(const Attention& a) {
  if (a.q.type == Type::kFp32) return {"the type", "is fp32, not fp16 or bf16"};
  if (choose_shape(a) == kForwardShapeCount) return {"the head size", "is over 256"};
  if (a.head_size % 8 != 0 || a.value_size % 8 != 0) {
    return {"the head size", "is not a multiple of 8"};
  }
  if (a.k_tokens == 0) return {"k", "is empty"};
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  if (const char* why = tma_obstacle(a.k, a.k_tokens)) return {"k", why};
  if (const char* why = tma_obstacle(a.v, a.k_tokens)) return {"v", why};
  return {"out", a.out.data != nullptr ? tma_obstacle(a.out, a.q_tokens) : nullptr};
}

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const ForwardShape& shape = kForwardShapes[choose_shape(a)];
  plan.workspace_bytes = plan_schedule(queue, a, shape).workspace_bytes();
  std::snprintf(plan.kernel, sizeof plan.kernel, "sm90 wgmma forward, %s, heads %d/%d, tile %dx%d",
                name_of(a.q.type), shape.head_size, shape.value_size, shape.tile_rows(),
                shape.block_keys);
}

void run_forward(const Queue& queue, const Attention& a, Workspace workspace) {
  const int index = choose_shape(a);
  const ForwardShape& shape = kForwardShapes[index];
  ForwardParams params{
      make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, 64),
      make_tensor_map(a.k, {a.batch, a.k_tokens, a.k_heads, a.head_size}, shape.block_keys),
      make_tensor_map(a.v, {a.batch, a.k_tokens, a.k_heads, a.value_size}, shape.block_keys),
      make_tensor_map(a.out, {a.batch, a.q_tokens, a.q_heads, a.value_size}, 16),
      a,
      plan_schedule(queue, a, shape).start(queue, a, workspace),
      a.scale * kLog2E};
  launcher(a.q.type, index, std::make_integer_sequence<int, kForwardShapeCount>{})(queue, params);
}

}  // namespace flashattn::sm90
