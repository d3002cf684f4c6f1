// What the kernel for chunks brings into L2 ahead of its use. TMA ignores a box that is out of
// bounds, so pages need no check.
#pragma once

#include "gpu/nvidia/chunk/tile.cuh"
#include "gpu/nvidia/sm90/chunk/chunk.h"
#include "gpu/nvidia/sm90/tma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The plan is read in chains of dependent loads: for the first job, and again by the merge.
FA_DEVICE void prefetch_plan(const ChunkPlan& plan) {
  constexpr int64_t kMostBytes = 32 << 10;
  const int64_t bytes =
      reinterpret_cast<const char*>(plan.outputs) - reinterpret_cast<const char*>(plan.queues);
  if (blockIdx.x % 16 != 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(plan.queues),
               "r"(static_cast<uint32_t>(lesser(bytes, kMostBytes))));
}

// Memory would be idle while the plan is made. So each of some threads takes a box of a sequence's
// last keys, which are neither shared nor behind a window.
template <class Config>
FA_DEVICE void prefetch_last_keys(const ChunkParamsWithMaps& params, int index) {
  const Attention& a = params.a;
  if (index >= params.early_boxes) return;
  const int box = static_cast<int>(blockIdx.x) * params.early_boxes + index;
  const int b = box / params.k_heads % a.batch;
  const Sequence s = read_sequence(a, b);
  const int key =
      (ceil_div(s.k_len, params.box_rows) - 1 - box / params.k_heads / a.batch) * params.box_rows;
  if (key < 0 || !params.query_counts.contains(s.q_len)) return;
  const Slot slot = a.pages.slot(b, s.k_start + key);
  const int head = box % params.k_heads;
  prefetch_tile<SharedTile<Config::kBlockKeys, Config::kHeadSize>>(
      params.k, Corner(a.k, slot.page, slot.token, head));
  prefetch_tile<SharedTile<Config::kBlockKeys, Config::kValueSize>>(
      params.v, Corner(a.v, slot.page, slot.token, head));
}

}  // namespace flashattn::gpu::nvidia::sm90
