// Merges the partial results of chunks: the parts of a query's own span, and of the prefixes that
// it shares. A lane takes 8 channels, and a team of lanes divides their parts if there are many.
#include "gpu/device/launch.cuh"
#include "gpu/math/epilogue.cuh"
#include "gpu/math/merge.cuh"
#include "gpu/nvidia/chunk/plan.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 3;  // blocks on a multiprocessor
constexpr int kAtOnce = 4;    // a lane's reads in flight

using MergedOctet = MergedRow<8, Units::kNatural>;

// Adds every `team`-th part of one query of a span, from `member` on.
template <Type kType>
FA_DEVICE void add_parts(const ChunkParams& params, const Span& span, int query, int head,
                         int channel, int member, int team, MergedOctet& merged) {
  const Attention& a = params.a;
#pragma unroll 1
  for (int first = member; first < span.parts; first += kAtOnce * team) {
    uint4 outputs[kAtOnce];
    SoftmaxState states[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int part = first + n * team;
      const int slot = span.first_slot + part * span.sequence.q_len + query;
      const int64_t row = int64_t{slot} * a.q_heads + head;
      outputs[n] = {};
      states[n] = SoftmaxState::empty();
      if (part >= span.parts) continue;
      outputs[n] =
          *reinterpret_cast<const uint4*>(params.plan.outputs + row * a.value_size + channel);
      states[n] = params.plan.states[row];
    }
    merged.add(states, [&](int n, int c) {
      const uint32_t pairs[] = {outputs[n].x, outputs[n].y, outputs[n].z, outputs[n].w};
      return unpack<kType>(pairs[c / 2] >> (c % 2 * 16));
    });
  }
}

template <Type kType>
__global__ void __launch_bounds__(kThreads, kResident)
    merge_kernel(const __grid_constant__ ChunkParams params, const Divisor row_octets,
                 const Divisor heads) {
  const Attention& a = params.a;
  const ChunkPlan& plan = params.plan;
  prefetch_parameters(params);
  admit_successor();
  // The plan was complete before the main loop let this kernel start, so it is read at once.
  // The acquire drops what L1 may hold of an earlier one.
  const int most_parts = __ldcg(&plan.queues->most_parts);
  int queries = 0;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];"
               : "=r"(queries)
               : "l"(&plan.queues->merged_queries)
               : "memory");
  const int octets = queries * heads * row_octets;
  // With batch_invariant, the order of a query's sum must not depend on other sequences.
  const int team_log2 = a.batch_invariant ? 0
                                          : lesser(highest_one(most_parts / (2 * kAtOnce) * 2 + 1),
                                                   kLanesLog2 - kLeastWidthLog2);
  const int width = kLanes >> team_log2;
  const int member = lane_index() / width;
  const int warps = static_cast<int>(gridDim.x) * (kThreads / kLanes);

  for (int first =
           (warp_index() * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x)) * width;
       first < octets; first += warps * width) {
    const int wanted = first + lane_index() % width;
    const int row = lesser(wanted, octets - 1) / row_octets;
    const int channel = lesser(wanted, octets - 1) % row_octets * 8;
    const int head = row % heads;
    const auto [b, query] = plan.merged_queries[row / heads];
    Span span = plan.spans[b];
    const bool good = plan.trunks[b] >= 0;
    const int token = span.sequence.q_start + query;

    await_predecessor();
    MergedOctet merged;
    for (bool more = good; more;) {
      more = span.parent >= 0;
      const Span parent = more ? plan.spans[span.parent] : Span{};
      const int own = token - span.sequence.q_start + (a.cu_q ? 0 : (b - span.batch) * a.q_tokens);
      add_parts<kType>(params, span, own, head, channel, member, 1 << team_log2, merged);
      span = parent;
    }
    merged.merge_team(width);

    const RowEpilogue finished(a, head, merged.state);
    const float factor = merged.state.normaliser() * finished.key_weight;
    const auto pair = [&](int c) {
      return pack<kType>(merged.out[c] * factor, merged.out[c + 1] * factor);
    };
    const bool writes = wanted < octets && member == 0;
    store_if(writes, a.out.row<uint16_t>(b, token, head) + channel,
             {pair(0), pair(2), pair(4), pair(6)});
    finished.store(writes && channel == 0, a, b, token, head);
  }
  await_predecessor();
}

}  // namespace

void launch_merge(const Queue& queue, const ChunkParams& params) {
  const Grid grid{queue.multiprocessors * kResident, kThreads};
  const Divisor row_octets = params.a.value_size / 8;
  const Divisor heads = params.a.q_heads;
  if (params.a.q.type == Type::kFp16) {
    launch<merge_kernel<Type::kFp16>>(queue, grid, params, row_octets, heads);
  } else {
    launch<merge_kernel<Type::kBf16>>(queue, grid, params, row_octets, heads);
  }
}

}  // namespace flashattn::gpu::nvidia
