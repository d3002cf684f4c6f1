#include "gpu/nvidia/sm90/eight_bit/eight_bit.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

int choose_size(const Attention& a) {
  const int* size = kEightBitHeadSizes;
  while (*size < greater(a.head_size, a.value_size)) ++size;
  return *size;
}

int tile_rows(const Attention& a) { return 64 * eight_bit_warpgroups(choose_size(a)); }

SchedulePlan plan_schedule(const Queue& queue, const Attention& a) {
  return {a, tile_rows(a), queue.multiprocessors};
}

template <bool kIntegers>
auto launcher(int size) {
  return size == 64    ? launch_eightbit<EightBitConfig<64, kIntegers>>
         : size == 128 ? launch_eightbit<EightBitConfig<128, kIntegers>>
                       : launch_eightbit<EightBitConfig<256, kIntegers>>;
}

bool wants(const Attention& a) { return is_quantised(a.q.type); }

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
  const auto& [queue, a, features, queries] = task;
  return TransposedValues{nullptr, choose_size(a)}.bytes(a) +
         plan_schedule(queue, a).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  const int size = choose_size(a);
  describe(plan, ", %s x %s x %s, heads %d, tile %dx%d", name_of(a.q.type), name_of(a.k.type),
           name_of(a.v.type), size, tile_rows(a), eight_bit_block_keys(size));
}

void run(const AttentionTask& task, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  const int size = choose_size(a);
  EightBitParams params{{}, {static_cast<uint8_t*>(workspace), size}};

  ForwardParams& forward = params.forward;
  forward.q = make_tensor_map(a.q, {a.batch, a.q_tokens, a.q_heads, a.head_size}, 64);
  forward.k = make_tensor_map(a.k, {a.batch, a.k_tokens, a.k_heads, a.head_size},
                              eight_bit_block_keys(size));
  forward.out = make_tensor_map(a.out, {a.batch, a.q_tokens, a.q_heads, a.value_size}, 16);
  forward.a = a;
  forward.scale_log2 = a.scale * kLog2E;
  forward.schedule =
      plan_schedule(queue, a).start(queue, a, params.values.data + params.values.bytes(a));
  transpose_values(queue, a, forward.schedule.tiling, params.values);
  (a.q.type == Type::kInt8 ? launcher<true>(size) : launcher<false>(size))(queue, params);
}

}  // namespace

AttentionKernel eight_bit() {
  return {.name = "sm90 wgmma 8-bit forward",
          .id = {FLASHATTN_KERNEL_EIGHT_BIT, FLASHATTN_INSTRUCTIONS_WGMMA},
          .accepts = kBasicFeatures + Features{Feature::kEightBitQuery, Feature::kQuantisedCache,
                                               Feature::kCentredKeys, Feature::kProbs},
          .wants = wants,
          .why_not = why_not,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
