// Summarising blocks of keys and choosing among them, on a GPU.
#pragma once

#include "cuda/runtime.h"

namespace flashattn::cuda {

void summarize(const Queue& queue, const Summarize& call);

void plan_select(const Queue& queue, const Select& call, flashattn_plan& plan);
void select_blocks(const Queue& queue, const Select& call, Workspace workspace);

}  // namespace flashattn::cuda
