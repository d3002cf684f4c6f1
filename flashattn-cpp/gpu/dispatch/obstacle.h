// Why the sizes or the layout of a call keep it from a tuned kernel.
#pragma once

#include <cstdio>

#include "common/attention.h"
#include "flashattn.h"

namespace flashattn::gpu {

// Two parts that form a sentence; false if there is no obstacle.
struct Obstacle {
  const char* subject;
  const char* predicate;

  explicit operator bool() const { return predicate != nullptr; }
};

inline constexpr int kLargestTunedHead = 256;

// Whether its heads need kernels of their own.
inline bool is_wide(const Attention& a) {
  return greater(a.head_size, a.value_size) > kLargestTunedHead;
}

// What all tuned kernels ask of the sizes, even those for wide heads.
inline Obstacle row_size_obstacle(const Attention& a) {
  if (a.head_size % 8 != 0 || a.value_size % 8 != 0) {
    return {"the head size", "is not a multiple of 8"};
  }
  return {"k", a.k_tokens == 0 || a.k.data == nullptr ? "is empty" : nullptr};
}

inline Obstacle size_obstacle(const Attention& a) {
  return is_wide(a) ? Obstacle{"the head size", "is over 256"} : row_size_obstacle(a);
}

// Why a tensor's rows cannot be moved 16 bytes at a time; null if they can.
inline const char* alignment_obstacle(const Rows& rows) {
  if (rows.channel_stride != 1) return "does not have stride 1 on its last axis";
  if (reinterpret_cast<uintptr_t>(rows.data) % 16 != 0) return "is not aligned to 16 bytes";
  const int64_t strides = rows.batch_stride | rows.token_stride | rows.head_stride;
  return strides * bytes_of(rows.type) % 16 != 0
             ? "has a stride that leaves rows not aligned to 16 bytes"
             : nullptr;
}

// Likewise for q, k and v.
inline Obstacle input_obstacle(const Attention& a) {
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  if (const char* why = alignment_obstacle(a.k)) return {"k", why};
  return {"v", alignment_obstacle(a.v)};
}

// All of these, for a forward kernel.
inline Obstacle forward_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (const Obstacle obstacle = input_obstacle(a)) return obstacle;
  return {"out", a.out.data != nullptr ? alignment_obstacle(a.out) : nullptr};
}

// Gives a plan its reason for the general kernel.
inline void explain(Obstacle obstacle, flashattn_plan& plan) {
  (void)std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason, "%s %s", obstacle.subject,
                      obstacle.predicate);
}

}  // namespace flashattn::gpu
