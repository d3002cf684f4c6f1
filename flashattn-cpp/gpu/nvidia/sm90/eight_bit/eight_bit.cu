#include "gpu/dispatch/carver.h"
#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/eight_bit/precision.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

// Blocks of queries seldom come in multiples of three warpgroups' rows, so they get two.
int tile_rows(const Attention& a) {
  const int rows = 64 * eight_bit_warpgroups(eight_bit_head_size(a));
  return a.kept && a.kept.queries % rows != 0 ? 128 : rows;
}

int block_keys(const Attention& a) { return eight_bit_block_keys(eight_bit_head_size(a)); }

SchedulePlan plan_schedule(const Queue& queue, const Attention& a) {
  return {a, tile_rows(a), queue.multiprocessors, block_keys(a)};
}

uint64_t values_bytes(const Attention& a) {
  return is_from_precision(a) ? 0 : TransposedValues(a, nullptr).bytes();
}

template <bool kIntegers>
auto launcher(int size) {
  return size == 64    ? launch_eightbit<EightBitConfig<64, kIntegers>>
         : size == 128 ? launch_eightbit<EightBitConfig<128, kIntegers>>
                       : launch_eightbit<EightBitConfig<256, kIntegers>>;
}

// Under `precision`, the kernel quantises q to k's type.
Type query_code_type(const Attention& a) { return is_from_precision(a) ? a.k.type : a.q.type; }

bool wants(const Attention& a) { return is_quantised(query_code_type(a)); }

Obstacle why_not(const Attention& a) {
  if (greater(a.head_size, a.value_size) > kLargestTunedHead)
    return {"the head size", "is over 256"};
  if (a.head_size % 16 != 0 || a.value_size % 16 != 0) {
    return {"the head size", "is not a multiple of 16"};
  }
  if (a.k_tokens == 0) return {"k", "is empty"};
  if (const char* why = tma_obstacle(a.q, a.q_tokens)) return {"q", why};
  if (const char* why = tma_obstacle(a.k, a.k_tokens)) return {"k", why};
  if (const char* why = alignment_obstacle(a.v)) return {"v", why};
  return {"out", a.out.data != nullptr ? tma_obstacle(a.out, a.q_tokens) : nullptr};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  return values_bytes(task.call) + plan_schedule(task.queue, task.call).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  describe(plan, ", %s x %s x %s, heads %d, tile %dx%d", name_of(query_code_type(a)),
           name_of(a.k.type), name_of(a.v.type), eight_bit_head_size(a), tile_rows(a),
           block_keys(a));
}

void run(const AttentionTask& task, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  const EightBitParams params{
      {.q = make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, 64),
       .k = make_tensor_map(a.k, {a.batch, a.k_tokens, a.k_heads, a.head_size}, block_keys(a)),
       .v = {},
       .out = make_tensor_map(a.out, {a.batch, a.q_tokens, a.q_heads, a.value_size}, 16),
       .bias = {},
       .a = a,
       .schedule = plan_schedule(queue, a).start(queue, a, Carver(workspace).at(values_bytes(a))),
       .scale_log2 = a.scale * kLog2E,
       .box_rows = block_keys(a),
       .always_careful = false},
      TransposedValues(a, is_from_precision(a) ? a.v.data : workspace),
      a.q.type == Type::kE5m2 || a.k.type == Type::kE5m2 || a.v.type == Type::kE5m2,
      a.kept && splits_tiles(a.kept, tile_rows(a), block_keys(a))};
  if (!is_from_precision(a)) transpose_values(queue, a, params.schedule.tiling, params.values);
  const int size = eight_bit_head_size(a);
  (a.k.type == Type::kInt8 ? launcher<true>(size) : launcher<false>(size))(queue, params);
}

}  // namespace

AttentionKernel eight_bit() {
  return {.name = "sm90 wgmma 8-bit forward",
          .id = {FLASHATTN_KERNEL_EIGHT_BIT, FLASHATTN_INSTRUCTIONS_WGMMA},
          .accepts =
              kBasicFeatures + Features{Feature::kEightBitQuery, Feature::kQuantisedCache,
                                        Feature::kCentredKeys, Feature::kProbs, Feature::kBlocks},
          .wants = wants,
          .why_not = why_not,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
