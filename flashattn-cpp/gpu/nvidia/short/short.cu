#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/short/short.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kLargestHead = 128;
// The decoding kernel is faster up to here. It gets no ragged prompts.
constexpr int kMostDecodedQueries = 16;
constexpr int kLeastRaggedQueries = 8;
// The host does not know the lengths of a ragged batch, so each sequence gets one thread block.
constexpr int kRaggedPiece = 256;
constexpr int kDensePiece = 128;
constexpr int kRaggedHeldKeys = 128;

int pieces_of(const Attention& a) { return a.cu_q ? 1 : ceil_div(a.q_tokens, kDensePiece); }

int held_keys(const Attention& a) {
  const int most = a.cu_k ? kRaggedHeldKeys : most_held_keys(short_head_size(a));
  return round_up(lesser(a.k_tokens, most), kShortTile);
}

bool pays(const Queue& queue, const Attention& a) {
  if (greater(a.head_size, a.value_size) > kLargestHead) return false;
  if (a.cu_q ? a.mean_queries() < kLeastRaggedQueries : a.q_tokens <= kMostDecodedQueries)
    return false;
  // Until each multiprocessor has a thread block, the main kernel's empty rows cost nothing.
  const int64_t blocks = int64_t{a.batch} * a.q_heads * pieces_of(a);
  return queue.multiprocessors <= blocks && blocks <= kMaxTokens;
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  describe(plan, ", %s, heads %d%s, %d KiB", name_of(a.q.type), short_head_size(a),
           a.is_featured() ? ", featured" : "",
           short_shared_bytes(short_head_size(a), held_keys(a)) / 1024);
}

template <Type kType, bool kFeatured>
auto launcher(int size) {
  return size == 32   ? launch_short<ShortConfig<kType, 32, kFeatured>>
         : size == 64 ? launch_short<ShortConfig<kType, 64, kFeatured>>
                      : launch_short<ShortConfig<kType, kLargestHead, kFeatured>>;
}

template <Type kType>
auto launcher(const Attention& a) {
  return a.is_featured() ? launcher<kType, true>(short_head_size(a))
                         : launcher<kType, false>(short_head_size(a));
}

void run(const AttentionTask& task, void* /*workspace*/) {
  const Attention& a = task.call;
  const auto launch = a.q.type == Type::kFp16 ? launcher<Type::kFp16>(a) : launcher<Type::kBf16>(a);
  launch(task.queue, {a, a.q_heads, a.group(), pieces_of(a), a.cu_q ? kRaggedPiece : kDensePiece,
                      held_keys(a)});
}

}  // namespace

AttentionKernel short_sequences(bool (*is_short)(const Attention& a)) {
  return {.name = "mma.sync short sequences",
          .id = {FLASHATTN_KERNEL_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kBasicFeatures - Feature::kBatchInvariant + kScoreFeatures - Feature::kBlocks +
                     Features{Feature::kDropout, Feature::kRanges},
          .wants = is_short,
          .pays = pays,
          .why_not = forward_obstacle,
          .most_queries =
              [](const Attention& a) {
                return a.cu_q && a.q_tokens > kRaggedPiece ? kRaggedPiece : kMaxTokens;
              },
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia
