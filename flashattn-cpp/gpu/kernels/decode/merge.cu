// Merges the parts of the tiles that decoding has cut. The workers of a tile's later parts share
// its output among them, so each reads about as much whether the tile has two parts or hundreds.
// The kernel is so short that its time is its count of instructions, hence shifts in place of
// divisions.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/decode/results.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;  // each stands for a worker, or for a slice of a wide one
constexpr int kResident = 4;               // blocks on a multiprocessor
constexpr int kAtOnce = 9;                 // a lane's reads in flight
constexpr int kLanesLog2 = kLanes == 32 ? 5 : 6;
constexpr int kLeastWidthLog2 = 2;  // of the quads that a warp takes at a time: 64 bytes of a part

// A team is the lanes that are a multiple of `apart` away. Calls use(bits) for each shuffle_xor of
// a reduction over it.
template <class Use>
FA_DEVICE void for_each_exchange(int apart, const Use& use) {
#pragma unroll
  for (int bits = kLanes / 2; bits >= 1 << kLeastWidthLog2; bits /= 2) {
    if (bits >= apart) use(bits);
  }
}

FA_DEVICE float max_across_team(float x, int apart) {
  for_each_exchange(apart, [&](int bits) { x = fmaxf(x, shuffle_xor(x, bits)); });
  return x;
}

// Four channels of a sum of parts, each weighted by its share of a row's total.
struct Sum {
  float x[4] = {};
  float weight = 0;
  float reference = -kInfinity;

  FA_DEVICE void raise_to(float top) {
    const float factor = weight_of<Units::kNatural>(reference, top);
    for (int i = 0; i < 4; ++i) x[i] *= factor;
    weight *= factor;
    reference = top;
  }

  FA_DEVICE void add(const float4 (&parts)[kAtOnce], const RowTotal (&totals)[kAtOnce]) {
    float top = reference;
    for (int n = 0; n < kAtOnce; ++n) top = fmaxf(top, totals[n].reference);
    raise_to(top);
    for (int n = 0; n < kAtOnce; ++n) {
      const float w = totals[n].sum * weight_of<Units::kNatural>(totals[n].reference, top);
      const float part[] = {parts[n].x, parts[n].y, parts[n].z, parts[n].w};
      for (int i = 0; i < 4; ++i) x[i] = fmaf(part[i], w, x[i]);
      weight += w;
    }
  }

  FA_DEVICE void add_across_team(int apart) {
    raise_to(max_across_team(reference, apart));
    for_each_exchange(apart, [&](int bits) {
      for (int i = 0; i < 4; ++i) x[i] += shuffle_xor(x[i], bits);
      weight += shuffle_xor(weight, bits);
    });
  }
};

struct MergeShape {
  Divisor slots;
  Divisor row_quads;
  int slices_log2;  // of each worker
};

template <bool kStatistics>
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
  const Share share = partials.shares[slot * params.split.columns + column];
  const Parts parts = share.parts;
  if (parts.count == 0) return;

  // The warp takes a few neighbouring quads of channels at a time, and a team of lanes reads the
  // parts of each.
  const int team_log2 =
      lesser(highest_one((parts.count - 1) / kAtOnce * 2 + 1), kLanesLog2 - kLeastWidthLog2);
  const int width_log2 = kLanesLog2 - team_log2;
  const int quads = share.rows.count * shape.row_quads;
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
    Sum sum;
#pragma unroll 1
    for (int first = 0; first < parts.count; first += kAtOnce << team_log2) {
      float4 outputs[kAtOnce];
      RowTotal totals[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        // Past the last part, that one is read again and weighs nothing.
        const int part = first + (n << team_log2) + member;
        const uint32_t at = partial_row(params, parts, lesser(part, parts.count - 1), column) + row;
        outputs[n] = *reinterpret_cast<const float4*>(partials.outputs + channel +
                                                      wide_product(at, a.value_size));
        totals[n] = partials.totals[at];
        if (part >= parts.count) totals[n].reference = -kInfinity;
      }
      sum.add(outputs, totals);
    }
    sum.add_across_team(1 << width_log2);
    const bool writes = wanted < quads && member == 0;
    const float inverse = sum.weight == 0 ? 0.0F : fast_divide(1.0F, sum.weight);
    const ResultRow result(a, share.rows, row, {sum.reference, sum.weight},
                           sum.reference != kSpoiled);
    result.store(writes, channel,
                 {sum.x[0] * inverse, sum.x[1] * inverse, sum.x[2] * inverse, sum.x[3] * inverse});
    result.store_total<kStatistics>(writes && channel == 0);
    sync_warp();
  }
}

}  // namespace

void launch_merge(const Queue& queue, const DecodeParams& params) {
  const int row_quads = params.a.value_size / 4;
  const int workers = params.split.slots * params.split.columns;
  // Few, wide workers are sliced until they fill the chip, or a slice has four quads for each lane.
  const int most_slices = lesser(queue.multiprocessors * kResident * kWarps / workers,
                                 params.partials.rows * row_quads / (4 * kLanes));
  int slices_log2 = 0;
  while (2 << slices_log2 <= most_slices) ++slices_log2;
  const MergeShape shape{params.split.slots, row_quads, slices_log2};
  const Grid grid{ceil_div(workers << slices_log2, kWarps), kThreads};
  if (params.a.row_max.data != nullptr) {
    launch<merge_kernel<true>>(queue, grid, shape, params);
  } else {
    launch<merge_kernel<false>>(queue, grid, shape, params);
  }
}

}  // namespace flashattn::gpu
