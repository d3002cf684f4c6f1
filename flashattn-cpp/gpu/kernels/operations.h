// The operations for which no vendor has kernels of its own.
#pragma once

#include "gpu/kernels/append.h"
#include "gpu/kernels/copy.h"
#include "gpu/kernels/padding.h"
#include "gpu/kernels/quantize/quantize.h"
#include "gpu/kernels/selection/selection.h"
#include "gpu/kernels/softmax/softmax.h"

namespace flashattn::gpu {

inline void bind_shared_operations(Backend& backend) {
  backend.copy.bind<copy>();
  backend.blank_padding.bind<blank_padding>();
  backend.append.bind<append>();
  backend.plan_quantize.bind<plan_quantize>();
  backend.quantize.bind<quantize>();
  backend.summarize.bind<summarize>();
  backend.plan_select.bind<plan_select>();
  backend.select.bind<select_blocks>();
  backend.plan_softmax.bind<plan_softmax>();
  backend.softmax.bind<run_softmax>();
  backend.plan_merge.bind<plan_merge>();
  backend.merge.bind<run_merge>();
}

}  // namespace flashattn::gpu
