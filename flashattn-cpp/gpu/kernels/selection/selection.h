// Summarising blocks of keys and choosing among them, on a GPU.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void summarize(const Queue& queue, const Summarize& call);

struct SelectWork;

// A vendor's kernel that selects on matrix instructions, for the sequences with more than a few
// queries. It is all zeros if there is none.
struct TileSelector {
  int32_t instructions;
  uint64_t (*packed_bytes)(const SelectWork& work);  // of work.packed
  void (*pick)(const Queue& queue, const SelectWork& work);
};

void plan_select(const TileSelector& tiles, const Select& call, flashattn_plan& plan);
void select_blocks(const TileSelector& tiles, const Queue& queue, const Select& call,
                   Workspace workspace);

}  // namespace flashattn::gpu
