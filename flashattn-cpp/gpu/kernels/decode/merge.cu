// The split-KV merge ("combine") kernel. The warps for a tile's parts after the first divide its
// output among them, so each reads about as much whether the tile has two parts or hundreds.
// Instruction count decides this short kernel's time, hence shifts instead of divisions.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/decode/results.cuh"
#include "gpu/math/merge.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;  // one per worker, or per slice of a wide worker
constexpr int kResident = 4;               // blocks on a multiprocessor
constexpr int kAtOnce = 9;                 // a lane's reads in flight

using MergedQuad = MergedRow<4, Units::kNatural>;

struct MergeShape {
  Divisor slots;
  Divisor row_quads;
  int slices_log2;  // of each worker
};

template <bool kStatistics, bool kFp32 = false>
__global__ void __launch_bounds__(kThreads, kResident)
    merge_kernel(const MergeShape shape, const __grid_constant__ DecodeParams params) {
  const Attention& a = params.a;
  const Partials& partials = params.partials;
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  const int slice = index & ((1 << shape.slices_log2) - 1);
  const int slot = (index >> shape.slices_log2) % shape.slots;
  const int column = (index >> shape.slices_log2) / shape.slots;
  prefetch_plain_parameters(params);
  admit_successor();
  await_predecessor();
  if (column >= params.split.columns) return;
  const MergeNote note = partials.notes[slot * params.split.columns + column];
  const Parts parts = note.parts;
  if (parts.count == 0) return;

  // The warp takes a few adjacent quads (4 channels) at a time, with a team for each.
  const int team_log2 =
      lesser(highest_one((parts.count - 1) / kAtOnce * 2 + 1), kLanesLog2 - kLeastWidthLog2);
  const int width_log2 = kLanesLog2 - team_log2;
  const int quads = note.rows.count * shape.row_quads;
  const int warps_log2 = highest_one(parts.count - 1) + shape.slices_log2;
  const int own = ((slot - parts.first_slot - 1) << shape.slices_log2) + slice;
  const int rounds = ((quads - 1) >> width_log2) + 1;
  const int member = lane_index() >> width_log2;

#pragma unroll 1
  for (int round = own * rounds >> warps_log2;
       round < lesser((own + 1) * rounds >> warps_log2, rounds); ++round) {
    const int wanted = (round << width_log2) + (lane_index() & ((1 << width_log2) - 1));
    const int quad = lesser(wanted, quads - 1);
    const int row = quad / shape.row_quads;
    const int channel = quad % shape.row_quads * 4;
    MergedQuad merged;
#pragma unroll 1
    for (int first = 0; first < parts.count; first += kAtOnce << team_log2) {
      float4 outputs[kAtOnce];
      SoftmaxState states[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        // Past the last part, read it again with a weight of 0.
        const int part = first + (n << team_log2) + member;
        const uint32_t at = partial_row(params, parts, lesser(part, parts.count - 1), column) + row;
        outputs[n] = *reinterpret_cast<const float4*>(partials.outputs + channel +
                                                      wide_product(at, a.value_size));
        states[n] = partials.states[at];
        if (part >= parts.count) states[n].row_max = -kInfinity;
      }
      merged.add(states, [&](int n, int c) {
        const float channels[] = {outputs[n].x, outputs[n].y, outputs[n].z, outputs[n].w};
        return channels[c];
      });
    }
    merged.merge_team(1 << width_log2);
    const bool writes = wanted < quads && member == 0;
    const float inverse = merged.state.normaliser();
    const float* out = merged.out;
    const ResultRow result(a, note.rows, row, merged.state, merged.state.row_max != kSpoiled);
    const float4 normalised{out[0] * inverse, out[1] * inverse, out[2] * inverse, out[3] * inverse};
    if constexpr (kFp32) {
      result.store_fp32(writes, channel, normalised);
    } else {
      result.store(writes, channel, normalised);
    }
    result.store_lse<kStatistics>(writes && channel == 0);
    sync_warp();
  }
}

}  // namespace

void launch_merge(const Queue& queue, const DecodeParams& params) {
  const int row_quads = params.a.value_size / 4;
  const int workers = params.split.slots * params.split.columns;
  // A few wide workers get several warps each, until the GPU is full or a lane has only four quads.
  const int most_slices = lesser(queue.multiprocessors * kResident * kWarps / workers,
                                 params.partials.rows * row_quads / (4 * kLanes));
  int slices_log2 = 0;
  while (2 << slices_log2 <= most_slices) ++slices_log2;
  const MergeShape shape{params.split.slots, row_quads, slices_log2};
  const Grid grid{ceil_div(workers << slices_log2, kWarps), kThreads};
  if (params.a.out.type == Type::kFp32) {
    launch<merge_kernel<true, true>>(queue, grid, shape, params);
  } else if (params.a.row_max.data != nullptr) {
    launch<merge_kernel<true>>(queue, grid, shape, params);
  } else {
    launch<merge_kernel<false>>(queue, grid, shape, params);
  }
}

}  // namespace flashattn::gpu
