#include <numeric>
#include <utility>

#include "sm90/forward/forward.h"
#include "sm90/tensor_map.h"

namespace flashattn::sm90 {
namespace {

// The smallest shape that holds the call's heads.
int choose_shape(const Attention& a) {
  int index = 0;
  while (a.head_size > kForwardShapes[index].head_size ||
         a.value_size > kForwardShapes[index].value_size) {
    ++index;
  }
  return index;
}

bool is_featured(const Attention& a) { return a.softcap > 0 || a.alibi; }

template <bool kFeatured, int... kIndex>
auto launcher(Type type, int shape, std::integer_sequence<int, kIndex...>) {
  using Launcher = void (*)(const Queue&, const ForwardParams&);
  constexpr Launcher kBf16[] = {launch_forward<ForwardConfig<Type::kBf16, kIndex, kFeatured>>...};
  constexpr Launcher kFp16[] = {launch_forward<ForwardConfig<Type::kFp16, kIndex, kFeatured>>...};
  return type == Type::kBf16 ? kBf16[shape] : kFp16[shape];
}

cuda::SchedulePlan plan_schedule(const Queue& queue, const Attention& a,
                                 const ForwardShape& shape) {
  return {a, shape.tile_rows(), queue.multiprocessors};
}

Extents cache_extents(const Attention& a, int channels) {
  return a.pages ? Extents{a.pages.count, a.pages.size, a.k_heads, channels}
                 : Extents{a.batch, a.k_tokens, a.k_heads, channels};
}

}  // namespace

cuda::Obstacle forward_obstacle(const Attention& a) {
  if (const cuda::Obstacle obstacle = cuda::size_obstacle(a)) return obstacle;
  if (is_quantised(a.k.type) || is_quantised(a.v.type)) return {"the cache", "is quantised"};
  const int k_tokens = cache_extents(a, 0).tokens;
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  if (const char* why = tma_obstacle(a.k, k_tokens)) return {"k", why};
  if (const char* why = tma_obstacle(a.v, k_tokens)) return {"v", why};
  return {"out", a.out.data != nullptr ? tma_obstacle(a.out, a.q_tokens) : nullptr};
}

uint64_t forward_workspace(const Queue& queue, const Attention& a) {
  return plan_schedule(queue, a, kForwardShapes[choose_shape(a)]).workspace_bytes();
}

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  const ForwardShape& shape = kForwardShapes[choose_shape(a)];
  cuda::add_kernel(plan, forward_workspace(queue, a),
                   "sm90 wgmma forward, %s, heads %d/%d, tile %dx%d%s", name_of(a.q.type),
                   shape.head_size, shape.value_size, shape.tile_rows(), shape.block_keys,
                   is_featured(a) ? ", featured" : "");
}

void run_forward(const Queue& queue, const Attention& a, int least_queries, Workspace workspace) {
  const int index = choose_shape(a);
  const ForwardShape& shape = kForwardShapes[index];
  const int piece_rows = a.pages ? std::gcd<int>(a.pages.size, shape.block_keys) : shape.block_keys;
  const ForwardParams params{
      make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, 64),
      make_tensor_map(a.k, cache_extents(a, a.head_size), piece_rows),
      make_tensor_map(a.v, cache_extents(a, a.value_size), piece_rows),
      make_tensor_map(a.out, {a.batch, a.q_tokens, a.q_heads, a.value_size}, 16),
      a,
      plan_schedule(queue, a, shape).start(queue, a, workspace, least_queries),
      a.scale * kLog2E,
      piece_rows};
  constexpr std::make_integer_sequence<int, kForwardShapeCount> kShapes;
  (is_featured(a) ? launcher<true>(a.q.type, index, kShapes)
                  : launcher<false>(a.q.type, index, kShapes))(queue, params);
}

}  // namespace flashattn::sm90
