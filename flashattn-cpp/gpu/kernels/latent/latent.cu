#include "gpu/device/residency.h"
#include "gpu/kernels/latent/latent.h"

namespace flashattn::gpu {
namespace {

constexpr int kWideRows = 64;
constexpr int kMostTokenParts = 8;
// Splitting a tile costs about as much as this many keys, in prologue and merge.
constexpr int kCutKeys = 512;

// With batch_invariant, only the head count may decide.
int choose_rows(const Attention& a) {
  const int usual_tokens = a.cu_q ? ceil_div(a.q_tokens, a.batch) : a.q_tokens;
  const int64_t rows = int64_t{a.q_heads} * (a.indices || a.batch_invariant ? 1 : usual_tokens);
  return rows <= 16 ? 16 : rows <= 32 ? 32 : kWideRows;
}

Workers choose_workers(const Queue& queue, const Attention& a, const LatentVariant& variant) {
  const int rows = choose_rows(a);
  const int tokens = a.indices ? 1 : greater(rows / a.q_heads, 1);
  // Speculative tokens go to adjacent workers, so that their keys are read from memory once.
  const int parts = ceil_div(a.q_tokens, tokens);
  const bool abreast =
      !a.has_query_lengths() && !a.indices && !a.batch_invariant && parts <= kMostTokenParts;
  const int blocks = blocks_that_fit(queue, variant.shared_bytes, variant.most_blocks);
  return {a.q_heads,
          rows,
          tokens,
          abreast ? parts : 1,
          variant.step_keys,
          blocks == 1 ? kCutKeys / variant.step_keys : 0,
          queue.multiprocessors * blocks,
          1};
}

Obstacle shape_obstacle(const Attention& a) {
  if (!a.values_from_keys) return {"indices", "is set without v_from_k"};
  if (a.value_size != kLatentChannels) return {"v_from_k", "is not 512"};
  if (a.head_size != kLatentChannels && a.head_size != kLatentChannels + kRotaryChannels) {
    return {"the head size", "is not 512 or 576"};
  }
  if (a.k_heads != 1) return {"k", "has more than one head"};
  return {"k", a.k_tokens == 0 || a.k.data == nullptr ? "is empty" : nullptr};
}

Obstacle format_obstacle(const Attention& a) {
  if (!is_quantised(a.k.type) || a.k.type == Type::kMla656) return {};
  if (a.k.type != Type::kE4m3) return {"k", "is quantised, but not to e4m3 or mla656"};
  if (a.k_quantisation.zeros.data != nullptr) return {"k_zero", "is set"};
  const Rows& scales = a.k_quantisation.scales;
  const bool varies = varies_by_token(scales) || scales.channel_stride != 0;
  return {"k_scale", varies ? "has more than one element" : nullptr};
}

}  // namespace

bool needs_latent_kernel(const Attention& a) {
  return a.indices || a.q_rotary.data != nullptr ||
         (a.values_from_keys && a.head_size > kLargestTunedHead);
}

Obstacle latent_obstacle(const Attention& a) {
  if (const Obstacle obstacle = shape_obstacle(a)) return obstacle;
  if (const Obstacle obstacle = format_obstacle(a)) return obstacle;
  if (const char* why = alignment_obstacle(a.k)) return {"k", why};
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  if (a.q_rotary.data != nullptr) {
    if (const char* why = alignment_obstacle(a.q_rotary)) return {"q_rotary", why};
  }
  return {"out", alignment_obstacle(a.out)};
}

uint64_t latent_workspace(ChooseLatent choose, const AttentionTask& task) {
  const auto& [queue, a, features, queries] = task;
  return split_workspace(a, choose_workers(queue, a, choose(a, choose_rows(a))), kMaxTokens);
}

void describe_latent(ChooseLatent choose, const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  const LatentVariant variant = choose(a, choose_rows(a));
  describe(plan, "%s, %s cache, tile %dx%d, %d KiB", a.indices ? " over indices" : "",
           name_of(a.k.type), choose_rows(a), variant.step_keys,
           ceil_div(variant.shared_bytes, 1024));
}

void run_latent(ChooseLatent choose, const AttentionTask& task, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  Attention in_parts = a;
  if (a.q_rotary.data == nullptr && a.head_size > kLatentChannels) {
    in_parts.q_rotary = a.q;
    in_parts.q_rotary.data = static_cast<uint16_t*>(a.q.data) + kLatentChannels;
  }
  const LatentVariant variant = choose(a, choose_rows(a));
  run_split(queue, in_parts, choose_workers(queue, a, variant), kMaxTokens, variant.launch,
            workspace);
}

}  // namespace flashattn::gpu
