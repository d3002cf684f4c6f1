// Forward over regrouped lists (pairs.h). Each pair attends to its block alone, and then each row
// merges its pairs in list order, so that results do not depend on the order of slots.
#include <climits>

#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/schedule.h"
#include "gpu/math/merge.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/regroup/gather.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/softmax.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace regroup {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int kStepKeys = 64;
constexpr int kMergeThreads = 256;
constexpr int kMergedAtOnce = 8;

constexpr int batch_size(int padded_size) { return padded_size <= 128 ? 128 : 64; }

// For each slot.
struct Partials {
  uint16_t* out;         // value_size numbers, divided by the sum
  SoftmaxState* states;  // in base 2
};

template <Type kElementType, int kPaddedSize>
struct ForwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr int kSize = kPaddedSize;
  static constexpr int kRows = batch_size(kSize);
  static constexpr int kSlabs = kRows / kWarps / kWarpRows;

  struct Shared {
    Tile<kRows, kSize> q;
    Tile<kStepKeys, kSize> k;
    Tile<kStepKeys, kSize> v;
    Range visible[kRows];
  };
};

// Writes the 16 slots from `slot` on, as far as `end`.
template <Type kType, int kSize>
FA_DEVICE void store_partials(const Partials& partials, int columns, int slot, int end,
                              Fragment<kSize>& out, const Softmax& softmax) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = sum_across<4>(softmax.row_sum[r]);
    out.scale_row(r, sum == 0 ? 0.0F : __fdividef(1, sum));
    const int own = slot + fragment_row(r);
    if (own < end && lane_index() % 4 == 0) partials.states[own] = {softmax.row_max[r], sum};
  }
  store_fragment<kType>(out, 1, partials.out + int64_t{slot} * columns, columns, end - slot,
                        columns);
}

// A block takes a batch. K loads during P * V, and V during Q * K^T.
template <class Config>
__global__ void __launch_bounds__(kThreads, 2)
    attend_kernel(const __grid_constant__ Pairs pairs, const Partials partials) {
  constexpr Type kType = Config::kType;
  constexpr int kSlabs = Config::kSlabs;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  const Attention& a = pairs.a;
  await_predecessor();
  if (static_cast<int>(blockIdx.x) >= pairs.totals->batches) return;

  const Gatherer<kThreads> job(pairs, static_cast<int>(blockIdx.x));
  const Range slots = job.batch.slots;
  const int first_key = uniform(job.keys.begin / kStepKeys * kStepKeys);
  job.load_keys(shared.k, a.k, a.head_size, first_key);
  job.load_queries(shared.q, a.q, a.head_size, slots.begin);
  commit_copies();
  job.load_keys(shared.v, a.v, a.value_size, first_key);
  commit_copies();
  if (threadIdx.x < Config::kRows) {
    const int slot = lesser(slots.begin + static_cast<int>(threadIdx.x), slots.end - 1);
    shared.visible[threadIdx.x] = job.sequence.keys_of(job.row_in(slot).query);
  }

  const int row = warp_index() * kSlabs * kWarpRows;
  const bool has_rows = uniform(row < slots.size()) != 0;
  Fragment<Config::kSize> out[kSlabs] = {};
  Softmax softmax[kSlabs];
#pragma unroll 1
  for (int key = first_key;; key += kStepKeys) {
    const bool more = uniform(key + kStepKeys < job.keys.end) != 0;
    Fragment<kStepKeys> scores[kSlabs] = {};
    await_copies<1>();
    __syncthreads();
    if (has_rows) {
      multiply<kType, Config::kSize>(scores, left<Over::kColumns>(shared.q, lane_index(), row),
                                     right<Over::kColumns>(shared.k, lane_index()));
    }
    await_tiles();
    if (more) job.load_keys(shared.k, a.k, a.head_size, key + kStepKeys);
    commit_copies();
    if (has_rows) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          scores[slab].scale_row(r, a.scale * kLog2E);
          hide_keys(scores[slab], r, shared.visible[row + slab * kWarpRows + fragment_row(r)], key);
        }
        const Rescale rescale = softmax[slab].absorb(scores[slab]);
        if (key != first_key) rescale.apply(out[slab]);
      }
      multiply<kType, kStepKeys>(
          out, [&](int slab, int step) { return round_square<kType>(scores[slab], step); },
          right<Over::kRows>(shared.v, lane_index()));
    }
    if (!more) break;
    __syncthreads();
    job.load_keys(shared.v, a.v, a.value_size, key + kStepKeys);
    commit_copies();
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    store_partials<kType>(partials, a.value_size, slots.begin + row + slab * kWarpRows, slots.end,
                          out[slab], softmax[slab]);
  }
}

using MergedChunk = MergedRow<8, Units::kBase2>;

// Adds the first kMergedAtOnce of `count` pairs, whose reads are in flight together.
template <Type kType>
FA_DEVICE void add_pairs(MergedChunk& merged, const Partials& partials, const int* slots, int count,
                         int column, int columns) {
  SoftmaxState states[kMergedAtOnce];
  uint4 chunks[kMergedAtOnce];
  int slot[kMergedAtOnce];
#pragma unroll
  for (int i = 0; i < kMergedAtOnce; ++i) slot[i] = i < count ? slots[i] : kNoSlot;
#pragma unroll
  for (int i = 0; i < kMergedAtOnce; ++i) {
    const uint16_t* from = partials.out + int64_t{slot[i]} * columns + column;
    states[i] = slot[i] != kNoSlot ? partials.states[slot[i]] : SoftmaxState::empty();
    chunks[i] = slot[i] != kNoSlot ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }
  merged.add(states, [&](int i, int c) {
    const uint32_t words[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
    return unpack<kType>(words[c / 2] >> (c % 2 * 16));
  });
}

template <class Config>
__global__ void __launch_bounds__(kMergeThreads, 3)
    merge_kernel(const __grid_constant__ Pairs pairs, const Partials partials) {
  constexpr int kRowThreads = Config::kSize / 8;
  const Attention& a = pairs.a;
  const auto index =
      static_cast<int>(blockIdx.x * (kMergeThreads / kRowThreads) + threadIdx.x / kRowThreads);
  const auto column = static_cast<int>(threadIdx.x % kRowThreads * 8);
  await_predecessor();
  if (index >= pairs.rows.size() || column >= a.value_size) return;
  MergedChunk merged;
  for (int i = 0; i < pairs.entries; i += kMergedAtOnce) {
    add_pairs<Config::kType>(merged, partials, pairs.slot_of + index * pairs.entries + i,
                             pairs.entries - i, column, a.value_size);
  }

  const Row row = pairs.locate(pairs.rows.begin + index);
  const Sequence sequence = pairs.sequence(row.b);
  if (row.query >= sequence.q_len) return;
  const int token = sequence.q_start + row.query;
  const float sum = merged.state.row_sum;
  const RowEpilogue finished(a, row.head,
                             SoftmaxState::from<Units::kBase2>(merged.state.row_max, sum));
  store_chunk<Config::kType>(row_of(a.out, row.b, token, row.head) + column, merged.out,
                             sum == 0 ? 0.0F : __fdividef(finished.key_weight, sum));
  finished.store(column == 0, a, row.b, token, row.head);
}

// With tiles of one query, the tile scheduler's prefix sum numbers the tokens.
SchedulePlan plan_lengths(const Attention& a) { return {without_lists(a), 1, INT_MAX}; }

// The lengths come first in the workspace.
struct ForwardPlan {
  Carver carver;
  Passes passes;
  Partials partials{};

  ForwardPlan(const Attention& a, void* workspace)
      : carver{reinterpret_cast<uintptr_t>(workspace), plan_lengths(a).workspace_bytes()},
        passes(a, {1, batch_size(padded_size(a)), false, carver.used,
                   a.value_size * sizeof(uint16_t) + sizeof(SoftmaxState), 0, 0}) {
    passes.lay_out(carver);
    carver.take(partials.states, passes.pairs());
    carver.take(partials.out, passes.pairs() * a.value_size);
  }
};

template <class Config>
void launch_pass(const Queue& queue, const Pairs& pairs, const Partials& partials) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= kLeastSharedKib * 1024);
  launch<attend_kernel<Config>>(queue, {pairs.most_batches(), kThreads, kSharedBytes}, pairs,
                                partials);
  const int blocks = ceil_div(pairs.rows.size(), kMergeThreads / (Config::kSize / 8));
  launch<merge_kernel<Config>>(queue, {blocks, kMergeThreads}, pairs, partials);
}

bool wants(const Attention& a) {
  return Passes::suit(a, 1, false) &&
         (a.out.data == nullptr || alignment_obstacle(a.out) == nullptr);
}

uint64_t workspace_bytes(const AttentionTask& task) {
  return ForwardPlan(task.call, nullptr).carver.used;
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  const Attention& a = task.call;
  describe(plan, ", %s, heads %d, passes %d", name_of(a.q.type), padded_size(a),
           ForwardPlan(a, nullptr).passes.count());
}

void run(const AttentionTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Attention& a = task.call;
  const ForwardPlan plan(a, workspace);
  const Tiling lengths =
      plan_lengths(a).start(queue, without_lists(a), workspace, task.queries.begin).tiling;
  for (int pass = 0; pass < plan.passes.count(); ++pass) {
    const Pairs pairs = plan.passes.invert(queue, pass, lengths.sequences, lengths.tiles_before);
    with_config<ForwardConfig>(
        a, [&](auto config) { launch_pass<decltype(config)>(queue, pairs, plan.partials); });
  }
}

}  // namespace
}  // namespace regroup

AttentionKernel regrouped_forward() {
  return {.name = "regrouped mma.sync forward",
          .id = {FLASHATTN_KERNEL_REGROUPED_FORWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kBasicFeatures + Features{Feature::kBlocks, Feature::kPages, Feature::kProbs},
          .wants = regroup::wants,
          .skips_short_sequences = true,
          .workspace_bytes = regroup::workspace_bytes,
          .describe = regroup::describe_variant,
          .run = regroup::run};
}

}  // namespace flashattn::gpu::nvidia
