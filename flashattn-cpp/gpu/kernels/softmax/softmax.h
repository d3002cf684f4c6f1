// Online softmax on its own. docs/kernels/softmax.md explains the kernels.
#pragma once

#include <type_traits>

#include "common/backend.h"
#include "gpu/device/warp.cuh"
#include "gpu/dispatch/obstacle.h"

namespace flashattn::gpu {

void plan_softmax(const Queue& queue, const RowSoftmax& call, flashattn_plan& plan);
void run_softmax(const Queue& queue, const RowSoftmax& call, Workspace workspace);

void plan_merge(const Queue& queue, const Merge& call, flashattn_plan& plan);
void run_merge(const Queue& queue, const Merge& call, Workspace workspace);

namespace online {

// Calls `action` with a floating-point type as a constant.
template <class Action>
void with_type(Type type, const Action& action) {
  if (type == Type::kFp32) return action(std::integral_constant<Type, Type::kFp32>{});
  if (type == Type::kFp16) return action(std::integral_constant<Type, Type::kFp16>{});
  action(std::integral_constant<Type, Type::kBf16>{});
}

// The least power of two that is no less than x, or else `most`, which is one too.
inline int power_of_two(int64_t x, int most) {
  int power = 1;
  while (power < x && power < most) power *= 2;
  return power;
}

// Calls action(first, count) for runs of tasks, each few enough for one grid.
template <class Action>
void in_grids(int64_t tasks, const Action& action) {
  constexpr int64_t kMost = lesser(1 << 24, kMostGridBlocks);
  for (int64_t first = 0; first < tasks; first += kMost) {
    action(first, static_cast<int>(lesser(tasks - first, kMost)));
  }
}

}  // namespace online
}  // namespace flashattn::gpu
