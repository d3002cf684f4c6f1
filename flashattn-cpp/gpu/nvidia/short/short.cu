#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/short/short.h"

namespace flashattn::gpu::nvidia {
namespace {

// The decoding kernel is faster up to here. It gets no ragged prompts.
constexpr int kMostDecodedQueries = 16;
constexpr int kLeastRaggedQueries = 8;

bool pays(const Queue& queue, const Attention& a) {
  if (!holds_queries(short_head_size(a)) || !fits_grid(a)) return false;
  if (a.cu_q ? a.mean_queries() < kLeastRaggedQueries : a.q_tokens <= kMostDecodedQueries)
    return false;
  // Until each multiprocessor has a thread block, the main kernel's empty rows cost nothing.
  return queue.multiprocessors <= a.batch * a.q_heads * plain_cut(a).pieces;
}

ShortCut choose_cut(const Queue& queue, const Attention& a) {
  return kTakesSmallCalls && !a.cu_q && !a.cu_k ? fastest_cut(queue, a).cut : plain_cut(a);
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention a = with_heads_as_queries(task.call);
  const ShortCut cut = choose_cut(task.queue, a);
  describe(plan, ", %s, heads %d%s", name_of(a.q.type), short_head_size(a),
           a.is_featured() ? ", featured" : "");
  if (cut.teams > 1 || cut.parts > 1) describe(plan, ", split %dx%d", int{cut.parts}, cut.teams);
  describe(plan, ", %d KiB", short_shared_bytes(short_head_size(a), cut.held_keys) / 1024);
}

template <Type kType, bool kFeatured>
auto launcher(int size) {
  if constexpr (kTakesSmallCalls) {
    if (size == 256) return launch_short<ShortConfig<kType, 256, true>>;
    if (size == 512) return launch_short<ShortConfig<kType, 512, true>>;
  }
  return size == 32   ? launch_short<ShortConfig<kType, 32, kFeatured>>
         : size == 64 ? launch_short<ShortConfig<kType, 64, kFeatured>>
                      : launch_short<ShortConfig<kType, 128, kFeatured>>;
}

template <Type kType>
auto launcher(const Attention& a) {
  return a.is_featured() ? launcher<kType, true>(short_head_size(a))
                         : launcher<kType, false>(short_head_size(a));
}

// The call for the channels of v from `first` on. The first launch writes the rows' states.
Attention with_values_from(int first, Attention a) {
  for (Rows* t : {&a.v, &a.out}) t->data = static_cast<uint16_t*>(t->data) + first;
  a.value_size = lesser(a.value_size - first, kMostShortValues);
  if (first > 0) a.lse.data = a.row_max.data = a.row_sum.data = nullptr;
  return a;
}

void run(const AttentionTask& task, void* /*workspace*/) {
  const Attention a = with_heads_as_queries(task.call);
  const auto launch = a.q.type == Type::kFp16 ? launcher<Type::kFp16>(a) : launcher<Type::kBf16>(a);
  const ShortCut cut = choose_cut(task.queue, a);
  for (int first = 0; first < a.value_size; first += kMostShortValues)
    launch(task.queue, {a.q_heads, a.group(), cut, with_values_from(first, a)});
}

}  // namespace

Obstacle short_obstacle(const Attention& a) {
  if (greater(a.head_size, a.value_size) > (kTakesSmallCalls ? 512 : 128))
    return {"the head size", "is too large"};
  if (const Obstacle obstacle = row_size_obstacle(a)) return obstacle;
  if (const Obstacle obstacle = input_obstacle(a)) return obstacle;
  for (const Rows& table : {a.bias, a.mask}) {
    if (table.data != nullptr && table.channel_stride != 1 && a.k_tokens > 1)
      return {"a table", "does not have stride 1 on its last axis"};
  }
  return {"out", a.out.data != nullptr ? alignment_obstacle(a.out) : nullptr};
}

AttentionKernel short_sequences(bool (*is_short)(const Attention& a)) {
  return {.name = "mma.sync short sequences",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kBasicFeatures - Feature::kBatchInvariant + kScoreFeatures - Feature::kBlocks +
                     Features{Feature::kDropout, Feature::kRanges},
          .wants = is_short,
          .pays = pays,
          .why_not = short_obstacle,
          .most_queries =
              [](const Attention& a) {
                return a.cu_q && a.q_tokens > kRaggedPiece ? kRaggedPiece : kMaxTokens;
              },
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia
