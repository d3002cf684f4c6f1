#include "gpu/nvidia/sm90/forward/forward.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/wide/wide.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

constexpr int kTileRows = kWideCluster * kWideRows;

bool wants(const Attention& a) {
  return is_wide(a) && greater(a.head_size, a.value_size) <= kWideChannels;
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = wide_obstacle(a)) return obstacle;
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  return cache_map_obstacle(a);
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  describe(plan, ", %s, heads %d, tile %dx%d", name_of(task.call.q.type), kWideChannels, kTileRows,
           kWideKeys);
}

void run(const AttentionTask& task, void* workspace) {
  const Attention& a = task.call;
  const int box_rows = box_rows_of(a, kWideKeys);
  launch_wide(
      task.queue,
      WideParams{start_schedule(task, kTileRows, workspace),
                 make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, kWideRows),
                 make_cache_map(a, a.k, a.head_size, box_rows),
                 make_cache_map(a, a.v, a.value_size, box_rows), box_rows});
}

}  // namespace

AttentionKernel wide_prompts() {
  return {.name = "sm90 wgmma wide forward",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_WGMMA},
          .accepts = kWideFeatures,
          .wants = wants,
          .why_not = why_not,
          .skips_short_sequences = true,
          .workspace_bytes =
              [](const AttentionTask& task) { return scheduled_workspace(task.call, kTileRows); },
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
