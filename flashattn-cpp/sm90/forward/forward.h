// The host's side of the wgmma forward kernel.
#pragma once

#include "cuda/schedule.h"
#include "sm90/forward/config.h"

namespace flashattn::sm90 {

struct ForwardParams {
  CUtensorMap q, k, v, out;
  Attention a;
  cuda::Schedule schedule;
  float scale_log2;
};

template <class Config>
void launch_forward(const Queue& queue, const ForwardParams& params);

// What keeps a call off the kernel, in two parts that form a sentence; false if nothing does.
struct Obstacle {
  const char* subject;
  const char* predicate;

  explicit operator bool() const { return predicate != nullptr; }
};

Obstacle forward_obstacle(const Attention& a);

void plan_forward(const Queue& queue, const Attention& a, flashattn_plan& plan);

void run_forward(const Queue& queue, const Attention& a, Workspace workspace);

}  // namespace flashattn::sm90
