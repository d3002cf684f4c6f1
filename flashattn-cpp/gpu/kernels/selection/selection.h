// Summarising blocks of keys and choosing among them, on a GPU.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void summarize(const Queue& queue, const Summarize& call);

void plan_select(const Queue& queue, const Select& call, flashattn_plan& plan);
void select_blocks(const Queue& queue, const Select& call, Workspace workspace);

}  // namespace flashattn::gpu
