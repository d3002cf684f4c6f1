// What the router knows of a kernel.
#pragma once

#include "common/backend.h"
#include "common/features.h"
#include "common/sequence.h"
#include "gpu/dispatch/obstacle.h"

namespace flashattn::gpu {

// A kernel's part of a call: the sequences whose number of queries lies in `queries`. Which kernel
// a sequence takes thus never depends on the rest of the batch.
template <class Call>
struct Task {
  const Queue& queue;
  const Call& call;
  Features features;  // of the call
  Range queries;
};

// A kernel, with the small launches that belong to it. All but `run` are pure functions.
template <class Call>
struct Kernel {
  const char* name = nullptr;
  KernelId id{};
  // It gets no call with any other feature.
  Features accepts{};
  // Whether it is the slow one, that takes any size and layout. A plan then says why it was taken.
  bool is_general = false;

  // Whether a call is of the kind that it is made for; null if all are.
  bool (*wants)(const Call& call) = nullptr;
  // Whether it beats the later kernels at such a call on this card; null if it always does.
  bool (*pays)(const Queue& queue, const Call& call) = nullptr;
  // What it cannot take among sizes and layouts; null if it takes all.
  Obstacle (*why_not)(const Call& call) = nullptr;

  // If set, it leaves the sequences with more queries than this to a later kernel. kMaxTokens says
  // that there are none.
  int (*most_queries)(const Call& call) = nullptr;
  // Whether it can be that later kernel. If not, it takes the short sequences too.
  bool skips_short_sequences = false;

  // If set, it only prepares data in its workspace, and this gives the call that is left for the
  // other kernels. While a call is only planned, `workspace` is not memory.
  Call (*prepared_call)(const Call& call, void* workspace) = nullptr;
  // If that call leaves its results in the workspace, this delivers them after its kernels.
  void (*deliver)(const Task<Call>& task, void* workspace) = nullptr;

  uint64_t (*workspace_bytes)(const Task<Call>& task) = nullptr;  // null if it needs none
  // Adds its configuration to the plan's text, after the name.
  void (*describe)(const Task<Call>& task, flashattn_plan& plan) = nullptr;
  // The queue's device is current, and the workspace is large enough.
  void (*run)(const Task<Call>& task, void* workspace) = nullptr;
};

// Of a call to forward or to backward.
template <class Call>
auto& attention_of(Call& call) {
  if constexpr (std::is_same_v<std::remove_const_t<Call>, Backward>) {
    return call.a;
  } else {
    return call;
  }
}

using AttentionKernel = Kernel<Attention>;
using AttentionTask = Task<Attention>;
using BackwardKernel = Kernel<Backward>;
using BackwardTask = Task<Backward>;
using MatmulKernel = Kernel<SoftmaxMatmul>;
using MatmulTask = Task<SoftmaxMatmul>;

}  // namespace flashattn::gpu
