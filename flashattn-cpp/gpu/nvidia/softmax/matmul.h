// The host's side of the product of a softmax with values on tensor cores.
#pragma once

#include "gpu/kernels/softmax/softmax.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

// Why the product cannot run on tensor cores.
inline Obstacle matmul_obstacle(const SoftmaxMatmul& call) {
  if (call.v.type == Type::kFp32) return {"v", "is fp32, not fp16 or bf16"};
  if (call.keys == 0 || call.value_size == 0) return {"v", "is empty"};
  if (call.value_size % 8 != 0) return {"v's head size", "is not a multiple of 8"};
  if (call.keys > 1 && call.scores.channel_stride != 1) {
    return {"scores", "does not have stride 1 on its last axis"};
  }
  if (const char* why = alignment_obstacle(call.v)) return {"v", why};
  return {"out", alignment_obstacle(call.out)};
}

// Each plug-in defines these two, with matmul.cuh.
void plan_matmul(const SoftmaxMatmul& call, flashattn_plan& plan);
void run_matmul(const Queue& queue, const SoftmaxMatmul& call);

}  // namespace flashattn::gpu::nvidia
