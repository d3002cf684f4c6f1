// The general forward kernel. A block takes a tile of queries of one head through the keys.
#include "gpu/device/launch.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/general/attending.cuh"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/general/seen_keys.cuh"
#include "gpu/kernels/schedule.h"
#include "gpu/kernels/trunk.cuh"

namespace flashattn::gpu::general {
namespace {

// Cached tokens with the scales of 8-bit attention, if any. `first` counts from the sequence's
// first token.
struct ScaledTokens : CachedTokens {
  const BlockScales& scales;
  int batch;
  int first;

  FA_DEVICE float read(int token, int channel) const {
    return CachedTokens::read(token, channel) * scales.at(batch, first + token, head, channel);
  }
};

// Like Tokens, for queries of any type.
struct Queries {
  const Attention& a;
  int batch;
  int start;  // of the sequence
  int first;
  int count;
  int head;
  int channels;

  FA_DEVICE float read(int token, int channel) const {
    return load_query(a, batch, start + first + token, head, channel) *
           a.q_scales.at(batch, first + token, head);
  }
};

template <int kSpans>
FA_DEVICE void attend_tile(const Attention& a, const Sequence& sequence, TileId id) {
  __shared__ Panels panels;
  __shared__ Slot slots[kSpan];
  const Range queries{id.index * kRows, lesser((id.index + 1) * kRows, sequence.q_len)};
  const TreeMask tree(a, id.batch, sequence, TrunkByWarp{});
  const Range keys =
      within_ranges(a, sequence, id.batch, id.head, queries, tree.keys_of_any(sequence, queries));
  const int first_token = sequence.q_start + queries.begin;
  const int k_head = id.head / a.group();
  const Queries q{a,       id.batch,   sequence.q_start, queries.begin, queries.size(),
                  id.head, a.head_size};
  const Scoring scoring(a, sequence, id.batch, id.head);
  RunningRows<kSpans> rows;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) rows.start(r, a, id.head);

  check_lists(a, sequence, id.batch, id.head, queries);
  for (int first_key = keys.begin; first_key < keys.end; first_key += kSpan) {
    const int count = lesser(kSpan, keys.end - first_key);
    const KeyBits seen = seen_keys(a, id.batch, id.head, queries, {first_key, first_key + count});
    if (seen == 0) continue;
    if (const int i = static_cast<int>(threadIdx.x); i < count) {
      slots[i] = a.pages.slot(id.batch, sequence.k_start + first_key + i);
    }
    __syncthreads();
    ThreadTile x = {};
    panels.add_products(x, q,
                        ScaledTokens{{a.k, a.k_quantisation, slots, count, k_head, a.head_size},
                                     a.k_scales,
                                     id.batch,
                                     first_key});
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int query = queries.begin + own_row(r);
      const Range visible = query < queries.end ? tree.keys_of(sequence, query) : Range{0, 0};
      const uint64_t lineage = query < queries.end ? tree.lineage(query, first_key) : 0;
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const int key = first_key + own_column(c);
        const bool is_seen = visible.contains(key) && (lineage >> own_column(c) & 1) != 0;
        x[r][c] = is_seen ? scoring.score(query, key, x[r][c], tree).value : -kInfinity;
      }
      rows.weigh(r, x[r]);
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        if (scoring.drops(query, first_key + own_column(c))) x[r][c] = 0;
      }
    }
    const ScaledTokens values{{a.v, a.v_quantisation, slots, count, k_head, a.value_size},
                              a.v_scales,
                              id.batch,
                              first_key};
    rows.add(panels, x, Seen<ScaledTokens>{values, seen});
  }

  const Tokens out(a.out, id.batch, first_token, queries.size(), id.head, a.value_size);
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r)
    rows.store(r, out, a, id.batch, first_token + own_row(r), id.head);
}

template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    general_kernel(const __grid_constant__ Attention a, const Schedule schedule) {
  __shared__ int next;
  await_predecessor();
  const int tiles = schedule.tiling.count(a);
  for (int position = static_cast<int>(blockIdx.x); position < tiles; position = next) {
    const TileId id = schedule.tiling.locate(a, position);
    attend_tile<kSpans>(a, schedule.tiling.sequence(a, id.batch), id);
    __syncthreads();
    if (threadIdx.x == 0) next = schedule.position_after(position);
    __syncthreads();
  }
}

SchedulePlan plan_schedule(const Queue& queue, const Attention& a) {
  return {a, kRows, kBlocksPerMultiprocessor * queue.multiprocessors};
}

uint64_t workspace_bytes(const AttentionTask& task) {
  return plan_schedule(task.queue, task.call).workspace_bytes();
}

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  describe(plan, ", %s, tile %dx%d", name_of(task.call.q.type), kRows, kSpan);
}

void run(const AttentionTask& task, void* workspace) {
  const auto& [queue, a, features, queries] = task;
  const Schedule schedule = plan_schedule(queue, a).start(queue, a, workspace);
  const Grid grid{schedule.blocks, kThreads};
  if (a.value_size <= kFewSpans * kSpan) {
    launch<general_kernel<kFewSpans>>(queue, grid, a, schedule);
  } else {
    launch<general_kernel<kMostSpans>>(queue, grid, a, schedule);
  }
}

}  // namespace

AttentionKernel forward() {
  return {.name = "general GPU forward",
          .id = {FLASHATTN_KERNEL_FORWARD},
          .accepts = kForwardFeatures,
          .is_general = true,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::general
